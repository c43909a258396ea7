"""`afd status`."""

import argparse
import asyncio
import dataclasses
import json
import os
import sys
import time

from afd_operator.cli.errors import CommandError
from afd_operator.cli.status.load import Readings, load_of, scrape
from afd_operator.cli.status.observation import Unavailable, observe
from afd_operator.cli.status.report import Report, report_of
from afd_operator.cli.status.tree import drawn
from afd_operator.kube.client import Client
from afd_operator.kube.credentials import NoCredentials, Source

_POLL_SECONDS = 2
_TIMEOUT_SECONDS = 20
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def main(options: argparse.Namespace) -> int:
    try:
        asyncio.run(_run(options))
    except (NoCredentials, Unavailable) as error:
        raise CommandError(str(error)) from None
    return 0


async def _run(options: argparse.Namespace) -> None:
    client = await Client.connect(
        Source.for_user(options.kubeconfig, options.context), _TIMEOUT_SECONDS
    )
    try:
        namespace = options.namespace or client.connection.namespace

        earlier: Readings = {}

        async def look() -> Report:
            nonlocal earlier
            seen = await observe(client, namespace, options.name)
            later = {} if options.no_load else await scrape(client, seen)
            if later and not earlier and not any(isinstance(e, str) for e in later.values()):
                # A rate takes two readings.
                await asyncio.sleep(_POLL_SECONDS)
                earlier, later = later, await scrape(client, seen)
            load, earlier = load_of(seen, earlier, later), later
            return report_of(seen, time.time(), load)

        report = await look()
        _show(report, options)
        # Polling outlasts a restart of the API server, and needs no right to watch.
        last: Report | str = report
        while options.watch:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                if last != (last := await look()):
                    _show(last, options)
            except Unavailable as error:
                if last != (last := str(error)):
                    print(f"{error} (still watching)", file=sys.stderr, flush=True)
    finally:
        await client.close()


def _show(report: Report, options: argparse.Namespace) -> None:
    if options.output == "json":
        print(json.dumps(dataclasses.asdict(report), indent=None if options.watch else 2))
    else:
        on_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        if options.watch:
            print(_CLEAR_SCREEN * on_terminal + time.strftime("--- %H:%M:%S"))
        colour = on_terminal and not os.environ.get("NO_COLOR")
        print(drawn(report, sys.stdout.encoding, colour=colour))
    sys.stdout.flush()
