"""The flags of `afd plan`, apart from it so that `afd --help` imports nothing heavy."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path


def add_plan_options(plan: argparse.ArgumentParser) -> None:
    model = plan.add_argument_group("the model").add_argument
    model("model", metavar="MODEL", help="a hub name, a checkpoint's folder or a config.json")
    model("--revision", help="a branch, tag or commit on the hub")
    model("--config", type=Path, metavar="FILE", help="read this config.json in place of MODEL's")
    model("--quantization", choices=["fp8"], help="quantize a 16-bit checkpoint while loading")
    model("--kv-cache-dtype", choices=["auto", "fp8"], help="(default: auto)")

    cards = plan.add_argument_group("the hardware").add_argument
    cards("--card", help="such as H100, H200 or A3 (default: the first profile's, else H100)")
    cards("--attention-card", metavar="CARD", help="(default: --card)")
    cards("--ffn-card", metavar="CARD", help="(default: --card)")
    cards("--devices", type=_count(4096), default=16, metavar="N", help="the budget (default: 16)")
    cards(
        "--profile",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a card's timings, from the GPU benchmark; repeat for each card",
    )
    cards(
        "--transport",
        choices=["nixl", "nixl-device", "ipc"],
        help="ipc if the roles share a machine and see each other's GPUs, nixl-device with "
        "GPUDirect RDMA or on NVL72, or nixl through host memory (default: nixl)",
    )
    cards("--link-gbytes", type=_amount, metavar="GB/S", help="the gigabytes a second of one link")

    load = plan.add_argument_group("the load").add_argument
    load(
        "--context",
        type=_tokens,
        default=4096,
        metavar="TOKENS",
        help="a sequence's mean length while it decodes, such as 8192 or 8k (default: 4096)",
    )
    load(
        "--max-length",
        type=_tokens,
        metavar="TOKENS",
        help="the longest sequence (default: twice the context, or the model's limit)",
    )
    load("--ms-per-token", type=_amount, default=50, metavar="MS", help="the limit (default: 50)")

    output = plan.add_argument_group("the output").add_argument
    output("--top", type=_count(1000), default=5, metavar="N", help="rows to print (default: 5)")
    output(
        "--row", type=_count(1000), default=1, metavar="N", help="to draw and write (default: 1)"
    )
    output("--chart", action="store_true", help="draw throughput against the ratio")
    output("-o", "--output", metavar="FILE", help="write an AFDDeployment; - for standard output")
    output("--name", help="its name (default: the model's)")
    output("--force", action="store_true", help="replace FILE if it exists")


def _count(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} should be a number from 1 to {most}")
        return int(text)

    return parse


def _tokens(text: str) -> int:
    if not (found := re.fullmatch("([1-9][0-9]{0,8})|([1-9][0-9]{0,4})[kK]", text)):
        raise argparse.ArgumentTypeError(f"{text!r} should be a number of tokens, like 8192 or 8k")
    return int(found[1]) if found[1] else 1024 * int(found[2])


def _amount(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} should be a number above 0, with no unit")
    return float(text)
