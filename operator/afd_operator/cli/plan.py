"""`afd plan`."""

import argparse
import sys
from pathlib import Path

from afd_operator.api.names import Json
from afd_operator.api.resource import AFDDeployment
from afd_operator.api.schema import InvalidResource
from afd_operator.cli.documents import to_yaml
from afd_operator.cli.errors import CommandError
from afd_operator.sizing import files, report
from afd_operator.sizing.deployment import colocates, deployment, name_for
from afd_operator.sizing.errors import SizingError
from afd_operator.sizing.families import read_model
from afd_operator.sizing.links import Transport, link_between
from afd_operator.sizing.model import Model
from afd_operator.sizing.profile import REFERENCE, Device, find_device, read_profile
from afd_operator.sizing.search import Question, make_plan, why_no_split


def main(options: argparse.Namespace) -> int:
    try:
        _plan(options)
    except SizingError as error:
        raise CommandError(str(error)) from None
    return 0


def _plan(options: argparse.Namespace) -> None:
    question = _question(options)
    plan = make_plan(question)
    # Where the deployment goes to standard output, nothing else may.
    stream = sys.stderr if options.output == "-" else sys.stdout
    print(report.summary(options.model, question), file=stream)
    if not plan.splits:
        if plan.unsplit:
            print("", report.table(plan, 0), "", report.verdict(plan), sep="\n", file=stream)
        raise why_no_split(question)
    if options.row > len(plan.splits):
        raise SizingError(f"--row {options.row}: the table ends at row {len(plan.splits)}")
    chosen = plan.splits[options.row - 1]
    parts = [report.table(plan, max(options.top, options.row))]
    parts.append(report.details(options.row, chosen))
    if options.chart:
        parts.append(report.chart(plan, chosen.layout))
    for part in (*parts, report.verdict(plan)):
        print(f"\n{part}", file=stream)
    if options.output:
        model = _spec_model(options)
        _write(
            deployment(question, chosen, options.name or name_for(model["name"]), model), options
        )
        if question.link.transport == "ipc" and not colocates(chosen.layout):
            print(
                "Ordinary pods cannot use CUDA IPC, so it is for `afd run`. For a cluster, choose "
                "a --row with one server for each set, which gets topology.colocate.",
                file=stream,
            )
        if question.link.transport == "nixl-device":
            print("Add engine.rdma or a ComputeDomain to it, or no link can open.", file=stream)


def _question(options: argparse.Namespace) -> Question:
    attention, ffn = _devices(options)
    transport: Transport = options.transport or "nixl"
    if attention.limits.accelerator == "ascend":
        if options.transport:
            raise SizingError("--transport is for NVIDIA cards; on Ascend the link is hccl")
        transport = "hccl"
    if transport == "ipc" and attention.name != ffn.name:
        raise SizingError("--transport ipc needs one machine, and so one card; use nixl")
    model = _model(options)
    context = options.context
    longest = options.max_length or min(2 * context, model.longest or 2 * context)
    for flag, tokens in (("--context", context), ("--max-length", longest)):
        if model.longest and tokens > model.longest:
            raise SizingError(f"{flag} {tokens}: the model takes at most {model.longest} tokens")
    if longest < context:
        raise SizingError(f"--max-length {longest}: use at least --context, which is {context}")
    link = link_between(attention, ffn, transport, options.link_gbytes)
    seconds = options.ms_per_token / 1e3
    return Question(model, attention, ffn, link, options.devices, context, longest, seconds)


def _devices(options: argparse.Namespace) -> tuple[Device, Device]:
    # Reversed, so that the last profile of a card counts.
    profiled = [read_profile(path) for path in reversed(options.profile)]
    default = options.card or (profiled[-1].name if profiled else REFERENCE)
    attention = find_device(options.attention_card or default, profiled)
    ffn = find_device(options.ffn_card or default, profiled)
    if attention.limits.accelerator != ffn.limits.accelerator:
        raise SizingError(
            f"{attention.name} for attention and {ffn.name} for the FFN are from different "
            "makers; give --attention-card and --ffn-card from one"
        )
    for unused in (each for each in profiled if each not in (attention, ffn)):
        print(f"{unused.profile}, a profile of {unused.name}, is not used", file=sys.stderr)
    return attention, ffn


def _model(options: argparse.Namespace) -> Model:
    path = options.config or files.find_config(options.model, options.revision)
    document = files.read_object(path)
    try:
        return read_model(
            document,
            fp8_weights=options.quantization == "fp8",
            fp8_cache=options.kv_cache_dtype == "fp8",
        )
    except SizingError as error:
        raise SizingError(f"{path}: {error}") from None


def _spec_model(options: argparse.Namespace) -> Json:
    name = options.model
    if files.is_local(name):
        # Not resolved: in the hub cache, config.json is a link out of its checkpoint.
        path = Path(name).absolute()
        if path.is_file() and path.name != files.CONFIG:
            raise SizingError(
                f"a deployment cannot load {name}; use: afd plan HUB_NAME_OR_PATH --config {name}"
            )
        name = str(path.parent if path.is_file() else path)
    given = {"name": name, "revision": options.revision, "quantization": options.quantization}
    return {key: value for key, value in given.items() if value}


def _write(document: Json, options: argparse.Namespace) -> None:
    try:
        AFDDeployment.parse(document)
    except InvalidResource as invalid:
        raise SizingError("\n".join(map(str, invalid.problems))) from None
    if options.output == "-":
        print(to_yaml([document]), end="")
        return
    try:
        with Path(options.output).open("w" if options.force else "x", encoding="utf-8") as file:
            file.write(to_yaml([document]))
    except FileExistsError:
        raise SizingError(f"{options.output} exists; add --force to replace it") from None
    except OSError as error:
        raise SizingError(f"{options.output}: {error.strerror}") from None
    print(f"\nWrote row {options.row} to {options.output}")
