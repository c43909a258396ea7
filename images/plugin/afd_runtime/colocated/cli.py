"""`afd-colocated`: an attention server and its own FFN set, in one container."""

import argparse
import os
import sys

from afd_runtime.colocated import devices, output
from afd_runtime.colocated.environment import role_environment
from afd_runtime.colocated.errors import FatalError
from afd_runtime.colocated.probe import Probe
from afd_runtime.colocated.processes import Command
from afd_runtime.colocated.supervisor import Supervisor
from afd_runtime.threads import spawn

_SEPARATOR = "--"
_FORM = "[OPTIONS] -- vllm serve ARGUMENTS -- afd-ffn ARGUMENTS"


def main(argv: list[str] | None = None) -> int:
    options = parse(sys.argv[1:] if argv is None else argv)
    probe = Probe(options.ffn_status_host, options.ffn_status_port)
    spawn("probe", probe.ask_forever)
    try:
        Supervisor(probe, options.stuck_seconds).run(*_commands(options))
    except FatalError as error:
        output.write(str(error))
        return error.exit_status
    return 0


def parse(argv: list[str]) -> argparse.Namespace:
    """The options, with each role's command as `attention` and `ffn`."""
    parts: list[list[str]] = [[]]
    for word in argv:
        if word == _SEPARATOR:
            parts.append([])
        else:
            parts[-1].append(word)
    parser = _parser()
    options, commands = parser.parse_args(parts[0]), parts[1:]
    if len(commands) != 2 or not all(commands):
        parser.error(f"it needs exactly two commands, each after a {_SEPARATOR}")
    options.attention, options.ffn = commands
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("afd-colocated", f"%(prog)s {_FORM}", __doc__)
    parser.add_argument(
        "--accelerator",
        choices=["nvidia", "cpu"],
        default="nvidia",
        help="with nvidia, it deals out the container's GPUs (default: nvidia)",
    )
    parser.add_argument(
        "--attention-ranks", type=_positive, default=1, help="attention's ranks (default: 1)"
    )
    parser.add_argument("--shards", type=_positive, default=1, help="the set's shards (default: 1)")
    parser.add_argument(
        "--ffn-status-host", default="127.0.0.1", help="the FFN's bind_host (default: 127.0.0.1)"
    )
    parser.add_argument(
        "--ffn-status-port",
        type=_positive,
        required=True,
        help="the FFN's status_port, which must differ from attention's",
    )
    parser.add_argument(
        "--stuck-seconds",
        type=_positive,
        default=60,
        help="how long the shards may fail /healthz before they are restarted (default: 60)",
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} should be a number from 1 to 65535")
    return int(text)


def _commands(options: argparse.Namespace) -> tuple[Command, list[Command]]:
    attention_env, ffn_env = (role_environment(role, os.environ) for role in ("attention", "ffn"))
    if options.accelerator == "nvidia":
        gpus = devices.container_gpus()
        visible = devices.deal(gpus, options.attention_ranks, options.shards)
        attention_env[devices.VISIBLE_DEVICES] = ",".join(visible.attention)
        ffn_env[devices.VISIBLE_DEVICES] = ",".join(visible.ffn)
        own = ", ".join(visible.ffn[: options.shards])
        output.say(f"GPUs of attention: {', '.join(visible.attention)}; of the shards: {own}")
    # Each shard is a process of the supervisor's own, so that one can be restarted alone.
    shards = [
        Command(f"shard {rank}", [*options.ffn, "--local-rank", str(rank)], ffn_env)
        for rank in range(options.shards)
    ]
    return Command("attention", options.attention, attention_env), shards


if __name__ == "__main__":
    sys.exit(main())
