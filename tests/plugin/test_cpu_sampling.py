"""Sampling on a CPU, against transformers' logits. On vLLM 0.35 its kernels are the plugin's."""

import pytest
import torch
import transformers

from afd_runtime.platforms.cpu.batches import prepare_mrope_positions
from support.checkpoints import VOCABULARY, prompts
from support.children import in_child
from support.sampling import sample

pytestmark = pytest.mark.model

SHORT, LONG = prompts([2, 70])
DRAWS, COLD = 300, 0.45
FILTERS = {"top_k": 4, "top_p": 0.7, "min_p": 0.2}
FAVOURED, STOP = 7, 9
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
HOT = {"temperature": 2, "max_tokens": 12, "ignore_eos": True}
PENALTIES = {"frequency_penalty": 1.5, "presence_penalty": 0.5, "logit_bias": {FAVOURED: 8}}
STOPPING = {"stop_token_ids": [STOP], "logit_bias": {STOP: 50}}
BATCHES = {
    **{
        name: [
            (SHORT, {"temperature": COLD, "max_tokens": 1, "seed": seed, name: value})
            for seed in range(DRAWS)
        ]
        for name, value in FILTERS.items()
    },
    "alone": [(SHORT, HOT | {"seed": 5})],
    "mixed": [(LONG, GREEDY), *((SHORT, HOT | {"seed": seed}) for seed in (5, 6, None, None))],
    "penalties": [(SHORT, GREEDY | PENALTIES)],
    "allowed": [(SHORT, HOT | {"allowed_token_ids": [3, 4], "seed": 0})],
    "stops": [(SHORT, GREEDY | STOPPING | {"min_tokens": least}) for least in (0, 4)],
    "prompts": [(prompt, GREEDY | {"prompt_logprobs": 0}) for prompt in (SHORT, LONG)],
    "full": [(SHORT * 126, GREEDY)],
}


@pytest.fixture(scope="module")
def answers(checkpoint):
    # The long prompt then takes several steps.
    small_steps = {"max_num_batched_tokens": 32, "max_num_seqs": 16}
    return in_child(sample, checkpoint("qwen3_moe"), BATCHES, **small_steps)


@pytest.fixture(scope="module")
def logits(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint("qwen3_moe"), dtype=torch.float32
    )
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0])


@pytest.mark.parametrize("name", FILTERS)
def test_draws_follow_the_filtered_distribution(answers, logits, name):
    ranked, tokens = (logits(SHORT)[-1] / COLD).softmax(-1).sort(descending=True)
    kept = {
        "top_k": torch.arange(VOCABULARY) < FILTERS["top_k"],
        "top_p": ranked.cumsum(0) - ranked < FILTERS["top_p"],
        "min_p": ranked >= FILTERS["min_p"] * ranked[0],
    }[name]
    assert kept.sum() > 1 and ranked[~kept].sum() > 0.05, "the filter would not show"
    drawn = torch.tensor([token for (token,), _ in answers[name]])
    counts = drawn.bincount(minlength=VOCABULARY)[tokens]
    assert counts[~kept].sum() == 0
    expected = DRAWS * ranked[kept] / ranked[kept].sum()
    assert ((counts[kept] - expected).abs() < 3.5 * expected.sqrt()).all()


def test_a_seed_repeats_in_any_batch_and_nothing_else_does(answers, logits):
    greedy, *hot = (tokens for tokens, _ in answers["mixed"])
    assert hot[0] == answers["alone"][0][0]
    assert len({tuple(tokens) for tokens in hot}) == 4
    assert len(set(hot[0])) > 9, "each position must have its own noise"
    assert greedy == logits(LONG + greedy[:-1])[len(LONG) - 1 :].argmax(-1).tolist()


def test_penalties_count_the_tokens_so_far(answers, logits):
    [(tokens, _)] = answers["penalties"]
    scores = logits(SHORT + tokens[:-1])[len(SHORT) - 1 :]
    scores[:, FAVOURED] += PENALTIES["logit_bias"][FAVOURED]
    each = torch.nn.functional.one_hot(torch.tensor(tokens), VOCABULARY)
    before = each.cumsum(0) - each
    scores -= PENALTIES["frequency_penalty"] * before + PENALTIES["presence_penalty"] * (before > 0)
    assert tokens == scores.argmax(-1).tolist()
    assert 1 < tokens.count(FAVOURED) < len(tokens)


def test_only_allowed_tokens_are_drawn(answers):
    assert set(answers["allowed"][0][0]) == {3, 4}


def test_min_tokens_holds_back_a_stop(answers):
    assert [tokens.index(STOP) for tokens, _ in answers["stops"]] == [0, 4]


def test_a_request_may_reach_the_models_length(answers):
    assert len(answers["full"][0][0]) == 4


def test_prompt_logprobs_are_the_unsplit_models(answers, logits):
    for prompt, (_, found) in zip((SHORT, LONG), answers["prompts"], strict=True):
        expected = logits(prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        assert found == pytest.approx(expected.tolist(), abs=1e-4)


def test_image_positions_come_from_the_prompt_and_then_count_on():
    positions, table = torch.zeros(3, 3, dtype=torch.int64), torch.arange(24).view(6, 4).int()
    # The request in row 1 is at its prompt's second token, and the one in row 0 is past its prompt.
    delta, rows, starts, lengths, done = map(
        torch.tensor, ([-2, 9], [1, 0], [0, 2, 3], [4, 4], [6, 1])
    )
    prepare_mrope_positions(positions, table, delta, rows, starts, lengths, done)
    assert positions.tolist() == [[13, 14, 4], [17, 18, 4], [21, 22, 4]]
