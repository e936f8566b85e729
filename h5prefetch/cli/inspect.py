"""`h5prefetch inspect`: how a file's datasets are stored, and what shuffling them will cost."""

import argparse
import asyncio
import os
import shutil
import textwrap
from math import prod
from typing import TYPE_CHECKING, Any

from h5prefetch.cli import storage_options
from h5prefetch.cli.table import printable, render
from h5prefetch.errors import DaemonError
from h5prefetch.model.layout import Layout
from h5prefetch.model.sizes import format_size

if TYPE_CHECKING:
    from h5prefetch.hdf5.requests import Listed
    from h5prefetch.planner.geometry import Geometry

_HEADER = ("dataset", "shape", "type", "size", "chunks", "filters", "path", "decodes")
_NAMES_SHOWN = 3
_WINDOW_SHARE = 0.85
"""Of the budget, once buffers and the batches in the trainer's hands have had theirs."""


def add_parser(subparsers: Any) -> None:
    summary = "list a file's datasets, and what a shuffle of each will cost"
    parser = subparsers.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("path", metavar="PATH", nargs="?", help="a dataset or group in the file")
    parser.add_argument("--axis", type=int, default=0, help="the axis of the samples (default: 0)")
    parser.add_argument("--socket", metavar="PATH", help="the daemon whose budget to assume")
    storage_options.add_to(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from h5prefetch.dataset.files import reaching, working_directory
    from h5prefetch.hdf5.catalog import Catalog
    from h5prefetch.hdf5.local import LocalWorker

    cwd = working_directory()
    with reaching(args.file, dict(args.storage_options)) as file:
        listing = Catalog(LocalWorker()).listing(file, args.path and os.fsencode(args.path), cwd)
    budget = _budget(args.socket)
    rows = []
    notes: dict[str, list[str]] = {}
    for listed in listing:
        name = os.fsdecode(listed.name)
        cells, advice = _report(listed, args.axis, budget)
        rows.append((name, *cells))
        for each in advice:
            notes.setdefault(each, []).append(name)
    if not rows:
        print("There is no dataset here.")
        return
    print(render(_HEADER, rows))
    _paragraph(
        f"decodes: about how often each chunk is decoded in an epoch of a full shuffle along axis "
        f"{args.axis}, with the present budget of {format_size(budget)}. Data that fits is decoded "
        "once, ever, and contiguous data needs none."
    )
    for note, names in notes.items():
        more = len(names) - _NAMES_SHOWN
        _paragraph(f"{', '.join(names[:_NAMES_SHOWN])}{f' and {more} more' * (more > 0)}: {note}")


def _paragraph(text: str) -> None:
    width = max(40, shutil.get_terminal_size().columns)
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    print("\n" + wrapper.fill(printable(text)))


def _report(listed: "Listed", axis: int, budget: int) -> tuple[list[str], list[str]]:
    """A dataset's cells and its advice, which does not name it so that it can be shared."""
    if (layout := listed.layout) is None:
        assert listed.failure is not None
        why = listed.failure.message.rpartition(" cannot be read: ")[2]
        return ["-"] * 5 + ["refused", "-"], [f"{why}."]
    geometry = _geometry(layout, axis)
    advice = _advice(layout, geometry, budget)
    if layout.shape and not geometry.cut.axes:
        advice.append(f"it has no axis {axis}, and is counted as one sample.")
    return _cells(layout, geometry, budget), advice


def _budget(socket: str | None) -> int:
    """That of the daemon which a loader would use."""
    from h5prefetch.client.endpoint import fetch_status
    from h5prefetch.daemon import config

    try:
        status = fetch_status(socket)
    except DaemonError:
        if socket:
            raise
    else:
        if socket or not status.private:
            return status.host_bytes_limit
    return asyncio.run(config.load()).host_cache


def _geometry(layout: Layout, axis: int) -> "Geometry":
    from h5prefetch.model import dtypes
    from h5prefetch.model.selection import View
    from h5prefetch.planner import tuning
    from h5prefetch.planner.geometry import Geometry

    axes = (axis,) if -len(layout.shape) <= axis < len(layout.shape) else ()
    dtype = dtypes.encode(dtypes.native(dtypes.decode(layout.dtype)))
    return Geometry(layout, View(axes, (), dtype), False, tuning.BLOCK_BYTES)


def _decodes(geometry: "Geometry", budget: int) -> float:
    """A visit comes a window's length after the last, plus the wait for the band's next row."""
    share = _WINDOW_SHARE * budget / max(1, geometry.rows * geometry.row_bytes)
    if share >= 1 or geometry.band_rows == 1:
        return 1.0
    return max(1.0, 1 / (share + 1 / geometry.band_rows))


def _cells(layout: Layout, geometry: "Geometry", budget: int) -> list[str]:
    size = geometry.rows * geometry.row_bytes
    fits = size <= _WINDOW_SHARE * budget
    decodes = "once" if fits else f"{_decodes(geometry, budget):.1f}"
    dtype, chunks = geometry.conversion.stored, layout.chunks
    size += prod(layout.shape) * layout.element_bytes
    return [
        str(layout.shape),
        _type_name(dtype),
        "~" * dtype.hasobject + format_size(size),
        str(chunks) if chunks else "contiguous" if geometry.contiguous else "-",
        ", ".join(stage.name for stage in layout.filters) or "-",
        "fallback" if layout.storage == "fallback" else "direct",
        "none" if geometry.contiguous else decodes,
    ]


def _type_name(dtype: Any) -> str:
    if dtype.names:
        return "compound"
    if dtype.hasobject:
        element = dtype.metadata["vlen"]
        return "string" if isinstance(element, type) else f"vlen {_type_name(element)}"
    if dtype.kind in "SV":
        return f"{dtype.kind}{dtype.itemsize}"
    return f"{dtype.name} big-endian" if dtype.byteorder == ">" else str(dtype)


def _advice(layout: Layout, geometry: "Geometry", budget: int) -> list[str]:
    advice = []
    size, decodes = geometry.rows * geometry.row_bytes, _decodes(geometry, budget)
    if layout.storage == "fallback":
        advice.append(f"read through h5py in worker processes, which is slower: {layout.reason}.")
    if (needed := geometry.chunk_bytes * geometry.buffer_factor) > budget:
        advice.append(f"its chunks are too large; raise the budget above {format_size(needed)}.")
    elif decodes >= 1.5 and not geometry.direct:
        verb = "read" if geometry.contiguous else "decoded"
        advice.append(
            f"it does not fit the budget, and {geometry.band_rows:,} samples share each "
            f"{'block' if geometry.contiguous else 'chunk'}, so a full shuffle has each {verb} "
            f"about {decodes:.1f} times an epoch. A budget of "
            f'{format_size(int(size / _WINDOW_SHARE))} holds it all, and shuffle="chunks" takes '
            "one pass an epoch with less mixing."
        )
    if layout.chunks and geometry.chunk_bytes < 4096 and prod(geometry.grid) > 100_000:
        advice.append("its chunks are tiny and many, so the fixed cost of each sets the speed.")
    return advice
