"""Draws a report for a terminal."""

import textwrap
from collections.abc import Iterator

from afd_operator.cli.status.report import Finding, GroupView, PodView, Report
from afd_operator.planner.prefetch import FETCHING

_GREEN, _YELLOW, _RED = 32, 33, 31
_COLOURS = {"Ready": _GREEN} | dict.fromkeys(("Pending", "Starting", "Stopping"), _YELLOW)
_IN_ASCII = str.maketrans("├└│─", "|`|-")
_PODS_NAMED = 3

# A line, and the branches below it.
_Branch = tuple[str, list["_Branch"]]


def drawn(report: Report, encoding: str, *, colour: bool) -> str:
    pods = [pod for group in (*report.servers, *report.sets) for pod in group.pods]
    name_width = max((len(pod.name) for pod in pods), default=0)
    state_width = max((len(pod.state) for pod in pods), default=0)
    several_links = len({group.link for group in (*report.servers, *report.sets)}) > 1

    def painted(text: str, code: int) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if colour else text

    def of_pod(pod: PodView) -> _Branch:
        state = painted(pod.state.ljust(state_width), _COLOURS.get(pod.state, _RED))
        return f"{pod.name:{name_width}}  {state}  {_whereabouts(pod)}", []

    def of_group(noun: str, group: GroupView) -> _Branch:
        notes = [f"{sum(pod.state == 'Ready' for pod in group.pods)}/{group.size} pods ready"]
        notes += ["with its own set"] * group.colocated
        notes += ["outdated"] * group.outdated + [f"link {group.link}"] * several_links
        return f"{noun} {group.id}: {', '.join(notes)}", [*map(of_pod, group.pods)]

    verdict = "Ready" if report.ready else f"Not ready ({report.reason})"
    is_failing = any(finding.reason != FETCHING for finding in report.troubles)
    code = _GREEN if report.ready else _RED if is_failing else _YELLOW
    lines = [
        f"{report.namespace}/{report.name}: {painted(verdict, code)}",
        _plain(f"Model:   {report.model}"),
        f"Answers: {f'yes, at {report.url}' if report.available else 'no'}",
        *([f"Counts:  {report.summary}"] if report.summary else []),
    ]
    if report.paths:
        counts = (f"{count} {path}" for path, count in report.paths.items())
        lines.append(f"Links:   {', '.join(counts)}")
    lines += _load_lines(report)
    for title, noun, groups in (
        ("Attention servers", "server", report.servers),
        ("FFN sets", "set", report.sets),
    ):
        if groups:
            lines += ["", title, *_lines([of_group(noun, group) for group in groups])]
    for finding in report.troubles:
        title = painted(_plain(finding.reason), _YELLOW if finding.reason == FETCHING else _RED)
        lines += ["", title + _sufferers(finding)]
        lines += [textwrap.indent(_plain(finding.message), "  "), f"  Try: {finding.advice}"]
    text = "\n".join(lines)
    if "utf" not in encoding.lower():
        text = text.translate(_IN_ASCII).encode(encoding, "replace").decode(encoding)
    return text


def _load_lines(report: Report) -> Iterator[str]:
    if report.load_error:
        yield _plain(f"Load:    unknown: {report.load_error}")
    if load := report.load:
        requests = f"{load.running} requests running, {load.queue} in the queue"
        yield f"Load:    {load.tokens_per_second:,.0f} tokens/s, {requests}"
        if load.waiting_share is not None:
            waiting = f"attention waits for it {load.waiting_share:.0%} of the time"
            yield f"FFN:     {load.rows_per_batch:,.0f} rows a batch; {waiting}"
        role = {"ffn": "the FFN", "attention": "attention", None: "neither role"}[load.bottleneck]
        yield f"Limit:   {role}" + (f". Try: {load.advice}" if load.advice else "")
    for part, message in report.autoscaling.items():
        yield _plain(f"Scaling: {part}: {message}")


def _lines(branches: list[_Branch]) -> Iterator[str]:
    for number, (line, below) in enumerate(branches, start=1):
        fork, stem = ("└─ ", "   ") if number == len(branches) else ("├─ ", "│  ")
        yield fork + line
        yield from (stem + each for each in _lines(below))


def _whereabouts(pod: PodView) -> str:
    text = f"on {pod.node.name}" if pod.node else "no node"
    if pod.node and pod.node.state not in ("Ready", None):
        text += f" ({pod.node.state})"
    return f"{text}, restarts: {pod.restarts}" if pod.restarts else text


def _sufferers(finding: Finding) -> str:
    named, more = ", ".join(finding.pods[:_PODS_NAMED]), len(finding.pods) - _PODS_NAMED
    return f": {named} and {more} more" if more > 0 else f": {named}" if named else ""


def _plain(text: str) -> str:
    """Messages hold the ends of logs, whose escape codes the terminal must not obey."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
