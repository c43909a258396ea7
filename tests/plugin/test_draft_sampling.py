"""On a CPU too, drafts leave the distribution of sampled tokens as the target's. All is seeded."""

import pytest
import torch

from support.children import in_child
from support.draft_checkpoints import write_drafted
from support.draft_sampling import sample_with_each, verify_each
from support.drafts import acceptance, engine_arguments

pytestmark = pytest.mark.model

TARGET = torch.tensor([[0.5, 0.3, 0.2, 0.0], [0.1, 0.2, 0.3, 0.4], [0.25, 0.05, 0.6, 0.1]])
DRAFT = torch.tensor([[0.2, 0.2, 0.3, 0.3], [0.5, 0.1, 0.1, 0.3]])
REQUESTS = 12_000


def assert_distributed_as(tokens, expected):
    shares = torch.bincount(tokens, minlength=len(expected)) / len(tokens)
    deviations = (expected * (1 - expected) / len(tokens)).sqrt()
    assert ((shares - expected).abs() <= 4 * deviations).all(), f"{shares} are not {expected}"


def test_verified_tokens_have_the_targets_distribution_whatever_the_drafts():
    cases = [(True, REQUESTS), (False, REQUESTS), (True, REQUESTS, True)]
    results = in_child(verify_each, *((TARGET, DRAFT, *case) for case in cases))
    # A token is accepted at the distributions' overlap, or at their product if it seemed sure.
    rates = (torch.minimum(TARGET[0], DRAFT[0]).sum(), TARGET[0] @ DRAFT[0], 0)
    for rows, rate in zip(map(torch.tensor, results), rates, strict=True):
        greedy, sampled = rows[::4], rows[torch.arange(REQUESTS) % 4 > 0]
        assert ((greedy == TARGET.argmax(-1)) | (greedy == -1)).all()
        assert (rows[:, 0] >= 0).all()
        assert_distributed_as((sampled[:, 1] >= 0).long(), torch.tensor([1 - rate, rate]))
        for tokens, expected in zip(sampled.T, TARGET if rate else TARGET[:1], strict=False):
            assert_distributed_as(tokens[tokens >= 0], expected)


def test_an_engine_that_drafts_keeps_to_temperature_top_k_and_top_p(tmp_path):
    case = write_drafted("mtp", "glm4_moe", tmp_path)
    samplings = [{"temperature": 0.2, "top_k": 4}, {"temperature": 0.15, "top_p": 0.7}]
    engine = engine_arguments(case, draft_sample_method="probabilistic") | {"seed": 0}
    results = in_child(sample_with_each, case.model, case.prompts * 3, samplings, **engine)
    for sampling, answers in zip(samplings, results, strict=True):
        assert 0.1 < acceptance(answers) < 0.9
        steps = [pair for a in answers for pair in zip(a.tokens, a.steps, strict=True)]
        tokens = torch.tensor([token for token, _ in steps])
        logits = torch.tensor([[step[token] for token in sorted(step)] for _, step in steps])
        shares, order = (logits / sampling["temperature"]).softmax(-1).sort(descending=True)
        shares[shares.cumsum(-1) - shares > sampling.get("top_p", 1)] = 0
        shares[:, sampling.get("top_k", len(logits[0])) :] = 0
        shares /= shares.sum(-1, keepdim=True)
        assert (shares[order == tokens[:, None]] > 0).all(), "a token lies outside the top ones"
        likeliest, expected = (tokens == order[:, 0]).sum(), shares[:, 0]
        assert abs(likeliest - expected.sum()) < 4 * (expected * (1 - expected)).sum().sqrt()
