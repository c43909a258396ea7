"""How far one server's log-probabilities are from another's."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from afd_operator.cli.verify.probes import TOP_TOKENS, Answer

# A sound split is about as far from the reference as the reference is from itself in other batches.
NOISE_FACTOR = 2
# In 32 bits the reference may have next to no noise, while a split still adds in another order.
SMALLEST_LIMIT = 1e-4


@dataclass(frozen=True)
class Difference:
    # The largest one is wherever a near tie changed an expert, so the mean is what is judged.
    mean: float
    worst: str


def compare(expected: Sequence[Answer], found: Sequence[Answer]) -> Difference:
    gaps = []
    for prompt, answers in enumerate(zip(expected, found, strict=True), start=1):
        for step, (wanted, got) in enumerate(zip(*answers, strict=True), start=1):
            # All that is known of a token outside the likeliest is that it is below them.
            ranked = sorted(got.likeliest.values(), reverse=True)
            ceiling = ranked[min(len(ranked), TOP_TOKENS) - 1]
            for token, value in wanted.likeliest.items():
                other = got.likeliest.get(token, min(value, ceiling))
                gaps.append(
                    (abs(value - other), prompt, step, token, value, got.likeliest.get(token))
                )
            if got.token != wanted.token:
                # Even a near tie can do this, and the later steps are then of different texts.
                break
    _, prompt, step, token, value, seen = max(gaps, key=lambda gap: gap[0])
    shown = f"is not among the likeliest {TOP_TOKENS}" if seen is None else f"has {seen:.4f}"
    worst = f"most at prompt {prompt}, step {step}: token {token} {shown}, against {value:.4f}"
    return Difference(statistics.fmean(gap[0] for gap in gaps), worst)
