"""The runtime of the last release, from this repository's history."""

import os
import subprocess
import sys
from pathlib import Path

RELEASE = "66c93a6"
_TESTS = Path(__file__).parents[1]


class Release:
    """Its own toy shard and client come with it, since they are written against its modules."""

    def __init__(self, folder):
        parts = ["images/plugin", "tests/support"]
        archive = subprocess.check_output(["git", "archive", RELEASE, *parts], cwd=_TESTS.parent)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        (folder / "reordering.py").symlink_to(_TESTS / "support/reordering.py")
        self._path = os.pathsep.join(map(str, [folder / "images/plugin", folder / "tests", folder]))

    def start(self, program, *arguments):
        """Runs Python text. Its output is a pipe of lines."""
        return subprocess.Popen(
            [sys.executable, "-u", "-c", program, *arguments],
            env=os.environ | {"PYTHONPATH": self._path, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
