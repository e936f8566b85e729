"""`h5prefetch bench`: a user's own file, timed with h5py and with h5prefetch."""

import argparse
import os
from typing import Any

from h5prefetch.cli import storage_options
from h5prefetch.cli.table import render
from h5prefetch.errors import UsageError
from h5prefetch.model.sizes import format_size
from h5prefetch.model.urls import is_url

_TELLING_SECONDS = 0.25


def add_parser(subparsers: Any) -> None:
    summary = "time a shuffle of your own dataset with h5py and with h5prefetch"
    parser = subparsers.add_parser("bench", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("path", metavar="PATH", help="the dataset in the file")
    parser.add_argument("--axis", type=int, default=0, help="the axis of the samples (default: 0)")
    parser.add_argument("--batch-size", type=int, default=64, help="(default: 64)")
    parser.add_argument("--seconds", type=float, default=10, help="for each side (default: 10)")
    parser.add_argument("--socket", metavar="PATH", help="the daemon's socket")
    storage_options.add_to(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from h5prefetch.cli.race import race
    from h5prefetch.dataset.files import reaching
    from h5prefetch.read import describe

    options = dict(args.storage_options)
    with reaching(args.file, options) as name:
        layout = describe(name, args.path)
    if not layout.shape:
        raise UsageError(f"{layout} is a single value; name a dataset that has samples")
    print(f"{layout}, shape {layout.shape}, in shuffled batches of {args.batch_size}:", flush=True)
    file, path = os.fsdecode(layout.file.path), os.fsdecode(layout.path)
    if is_url(name):  # A stamp's name lacks the URL's query.
        file = args.file if layout.file.path == name else file
    result = race(file, path, args.axis, args.batch_size, args.seconds, args.socket, options)
    stats = result.stats
    stages = {"reading": "read_seconds", "decoding": "decode_seconds", "copying": "copy_seconds"}
    total = sum(stats[key] for key in stages.values()) or 1.0
    rows = [
        (name, f"{stats[key]:.2f} s", f"{stats[key] / total:.0%}") for name, key in stages.items()
    ]
    print(
        *result.lines(),
        "",
        render(("The daemon's threads", "time", "share"), rows),
        "",
        f"The daemon read {format_size(stats['bytes_read'])}.",
        f"Chunks decoded: {stats['chunks_decoded']:,}, or {stats['decodes_per_chunk']:.1f} for "
        "each chunk and epoch.",
        f"Bottleneck: {stats['bottleneck']}. {stats['remedy']}",
        sep="\n",
    )
    if result.ours.later_seconds < _TELLING_SECONDS:
        print("This dataset is so small that the rates mean little.")
