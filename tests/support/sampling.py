"""Requests with any sampling parameters, to an engine on the plugin's CPU kernels."""

from support.engines import unsplit_engine


def sample(model, batches, **engine):
    """For each request of each named batch: its tokens, and its prompt's log-probabilities."""
    from vllm import SamplingParams

    llm = unsplit_engine(model, **engine)
    answers = {}
    for name, batch in batches.items():
        results = llm.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in batch],
            [SamplingParams(detokenize=False, **settings) for _, settings in batch],
            use_tqdm=False,
        )
        answers[name] = [(list(r.outputs[0].token_ids), _of_prompt(r)) for r in results]
    return answers


def _of_prompt(result):
    steps = zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=False)
    return [step[token].logprob for token, step in steps if step]
