"""How one architecture is built and compared."""

from collections.abc import Callable
from dataclasses import dataclass, field

from support.checkpoints import difference, difference_from_unsplit, prompts
from support.children import in_child
from support.engines import Split, generate_unsplit, placement

LIMIT = 1e-4
PLACEMENTS = {"default": placement(), "async": placement("attention", routed=True, experts=3)}


@dataclass(frozen=True)
class Case:
    write: Callable
    """Puts a tiny seeded checkpoint into the folder that it is given."""
    reference: str = "transformers"
    """Or "vLLM", unsplit, where transformers lacks the model or disagrees with that."""
    note: str = ""
    engine: dict = field(default_factory=dict)
    prepare: Callable | None = None


def error_of(case, model, afd, **server):
    """The largest error in any log-probability. Other greedy tokens count as an infinite one."""
    with Split(model, afd, case.prepare, **case.engine) as split:
        answers = split.answer(prompts(), **server)
    if case.reference == "transformers":
        error, same_tokens = difference_from_unsplit(model, answers)
    else:
        unsplit = unsplit_answers(case, model)
        error, same_tokens = difference(answers, [unsplit[tuple(a[0])] for a in answers])
    return error if same_tokens or error >= LIMIT else float("inf")


_ANSWERS = {}


def unsplit_answers(case, model):
    if model not in _ANSWERS:
        answers = in_child(generate_unsplit, model, prompts(), case.prepare, **case.engine)
        _ANSWERS[model] = {tuple(answer[0]): answer for answer in answers}
    return _ANSWERS[model]
