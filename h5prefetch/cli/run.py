"""`h5prefetch run`: an unchanged program, with every torch `DataLoader` working as ours does."""

import argparse
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from h5prefetch import dropin
from h5prefetch.errors import UsageError

_USAGE = "h5prefetch run [--no-foresight] (SCRIPT | -m MODULE) [ARGUMENT ...]"
NO_FORESIGHT = "H5PREFETCH_NO_FORESIGHT"
_OWN = {"--no-foresight", "-h", "--help"}


def add_parser(subparsers: Any) -> None:
    summary = "run a Python program with its torch DataLoaders working as h5prefetch's"
    parser = subparsers.add_parser(
        "run", help=summary, description=summary, usage=_USAGE, allow_abbrev=False
    )
    parser.add_argument(
        "--no-foresight", action="store_true", help="prefetch nothing from the sampler's order"
    )
    parser.set_defaults(run=run)


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Ours, and those of the program to run, which argparse would take for its own or change."""
    count = len(arguments)
    if arguments and arguments[0] == "run":
        count = len(list(takewhile(_OWN.__contains__, arguments[1:]))) + 1
    return list(arguments[:count]), list(arguments[count:])


def run(args: argparse.Namespace) -> None:
    """It becomes a plain Python, so the program's `__main__`, signals and status are its own."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if program in ([], ["-m"]):
        raise UsageError(f"name the program to run: {_USAGE}")
    startup = os.path.join(os.path.dirname(dropin.__file__), "startup")
    paths = filter(None, [startup, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    if args.no_foresight:
        os.environ[NO_FORESIGHT] = "1"
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []  # As torchrun asks.
    os.execv(sys.executable, [sys.executable, *unbuffered, *program])
