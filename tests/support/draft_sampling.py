"""Draws many tokens through vLLM's rejection sampler on the CPU kernels, in a child process."""

import types

import torch

from afd_runtime import platforms
from support.drafts import ask
from support.engines import unsplit_engine


def verify(target, draft, draft_is_known, requests, padded=False):
    """Each row of the result is a request's tokens, then -1. Every fourth request is greedy.

    `target` has a distribution for each draft token, and a last one for the bonus token.
    """
    platforms.current().prepare_process()
    from vllm.v1.sample.rejection_sampler import rejection_sample

    torch.manual_seed(0)
    length = len(draft)
    temperature = (torch.arange(requests) % 4 > 0).float()
    drafted = torch.multinomial(draft.repeat(requests, 1), 1).flatten().int()
    bonus = torch.multinomial(target[-1], requests, replacement=True)
    return rejection_sample(
        torch.full_like(drafted, -1) if padded else drafted,
        [length] * requests,
        length,
        length * torch.arange(1, requests + 1),
        draft.repeat(requests, 1) if draft_is_known else None,
        target[:-1].log().repeat(requests, 1),
        torch.where(temperature == 0, target[-1].argmax(), bonus)[:, None],
        types.SimpleNamespace(
            all_greedy=False, all_random=False, temperature=temperature, generators={}
        ),
    ).tolist()


def verify_each(*cases):
    return [verify(*case) for case in cases]


def sample_with_each(model, prompts, samplings, **engine):
    llm = unsplit_engine(model, **engine)
    return [ask(llm, prompts, **sampling) for sampling in samplings]
