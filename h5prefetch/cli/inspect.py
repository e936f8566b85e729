"""`h5prefetch inspect`: what files hold, what shuffling it will cost, and a `Dataset` for it."""

import argparse
import glob
import os
from typing import Any

from h5prefetch.cli import storage_options


def add_parser(subparsers: Any) -> None:
    summary = "list what files hold and what a shuffle will cost, and write a Dataset for it"
    parser = subparsers.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("files", metavar="FILE", nargs="+", help="paths, URLs or globs")
    parser.add_argument("path", metavar="PATH", nargs="?", help="a dataset or group in the files")
    parser.add_argument(
        "--axis", type=int, help="the axis of the samples (default: the format's, or 0)"
    )
    parser.add_argument("--socket", metavar="PATH", help="the daemon whose caches to assume")
    storage_options.add_to(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from h5prefetch.cli import listing

    files, path = list(args.files), args.path
    if path is None and len(files) > 1 and not _names_files(files[-1]):
        path = files.pop()
    listing.show(files, path, args.axis, args.socket, dict(args.storage_options))


def _names_files(argument: str) -> bool:
    return "://" in argument or glob.has_magic(argument) or os.path.isfile(argument)
