"""`h5prefetch inspect`: what files hold, what shuffling it will cost, and a `Dataset` for it."""

import argparse
import contextlib
import glob
import os
import re
import shutil
import string
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from h5prefetch.cli import folding, meanings, suggestion
from h5prefetch.cli.folding import Family, FoundDataset
from h5prefetch.cli.forecast import Caches, Forecast
from h5prefetch.cli.suggestion import Suggestion
from h5prefetch.cli.table import printable, render
from h5prefetch.cli.trials import Trials
from h5prefetch.dataset import files as paths
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.hdf5.worker.service import LocalWorker
from h5prefetch.model import dtypes
from h5prefetch.model.layout import Layout
from h5prefetch.model.sizes import format_size
from h5prefetch.user.progress import ProgressBar

_HEADER = ("dataset", "shape", "type", "size", "chunks", "filters", "path", "decodes")
_NAMES_SHOWN = 3
_MEMBERS_SHOWN = 64
_SECRET = re.compile("key|secret|token|password|sas|header|credential|account", re.IGNORECASE)


def run(args: argparse.Namespace) -> None:
    given, path, axis, options = [*args.files], args.path, args.axis, dict(args.storage_options)
    if path is None and len(given) > 1 and not _names_files(given[-1]):
        path = given.pop()
    cwd, catalog = paths.working_directory(), Catalog(LocalWorker())
    files, reach = paths.expand(paths.as_paths(given), cwd, options)
    with paths.reading_here(reach):
        entries = folding.fold(_list(catalog, files, path, cwd))
        trials = Trials(catalog, files, cwd)
        variables = trials.variables(entries)
        dimensions, differences = meanings.dimensions(variables), meanings.notes(variables)
        suggested = suggestion.suggest(variables, trials, axis)
    caches = Caches.of(args.socket)
    if not entries:
        print("There is no dataset here.")
        return
    names = {each.entry.pattern: each.names for each in variables if not each.is_sparse}
    notes = _table(entries, names, len(files), axis or 0, caches)
    if dimensions:
        print("\n" + render(("dimension", "length", "range"), dimensions))
    for name, note in *differences, *suggested.refusals:
        notes.setdefault(note, []).append(name)
    for note, own in notes.items():
        more = len(own) - _NAMES_SHOWN
        _paragraph(f"{', '.join(own[:_NAMES_SHOWN])}{f' and {more} more' * (more > 0)}: {note}")
    if suggested.fields:
        _paragraph("To start from, with the most data whose rows line up:")
        print("\n" + _code(given, suggested, options))


def _names_files(argument: str) -> bool:
    return "://" in argument or glob.has_magic(argument) or os.path.isfile(argument)


def _list(
    catalog: Catalog, files: tuple[bytes, ...], path: str | None, cwd: bytes
) -> list[FoundDataset]:
    found: list[FoundDataset] = []
    with contextlib.closing(ProgressBar("h5prefetch: opening")) as bar:
        for number, file in enumerate(files):
            listing = catalog.listing(file, os.fsencode(path) if path else None, cwd)
            for each in listing:
                others = each.layout.depends if each.layout and not each.layout.boxes else ()
                found.append(FoundDataset(number, each, bool(others)))
            bar.update(number + 1, len(files))
    return found


def _table(
    entries: list[Family], names: dict[bytes, list[str]], files: int, axis: int, caches: Caches
) -> dict[str, list[str]]:
    """Print it. Gives the notes, each with the datasets that it is about."""
    rows, counted = [], any(len(entry.found) > 1 for entry in entries)
    notes: dict[str, list[str]] = {}
    for entry in entries:
        name = os.fsdecode(entry.pattern)
        cells, said = _report(entry, names.get(entry.pattern, []), axis, caches)
        rows.append((name, *[f"{len(entry.found):,}"] * counted, *cells))
        if lacking := files - len({each.file for each in entry.found}):
            said.append(f"missing from {lacking:,} of the {files:,} files.")
        for each in said:
            notes.setdefault(each, []).append(name)
    print(render((_HEADER[0], *["parts"] * counted, *_HEADER[1:]), rows))
    _paragraph(
        f"decodes: about how often each chunk is decoded in an epoch of a full shuffle along axis "
        f"{axis}, with the present budget of {format_size(caches.memory)} and no disk cache. Data "
        "that fits is decoded once, ever, and contiguous data needs none."
    )
    return notes


def _report(
    entry: Family, names: list[str], axis: int, caches: Caches
) -> tuple[list[str], list[str]]:
    """An entry's cells and its notes, which do not name it so that they can be shared."""
    failures = (each.listed.failure for each in entry.found)
    notes = [f"{f.message.rpartition(' cannot be read: ')[2]}." for f in failures if f][:1]
    if not (layouts := entry.layouts):
        return ["-"] * 5 + ["refused", "-"], notes
    nbytes = sum(map(suggestion.stored_bytes, layouts))
    largest = max(layouts, key=suggestion.stored_bytes)
    forecast, dtype = Forecast(largest, nbytes, axis, caches), dtypes.decode(largest.dtype)
    cells = [
        _shape([suggestion.shape_of(each) for each in layouts], names),
        _either(_type_name(dtypes.decode(code)) for code in {each.dtype for each in layouts}),
        "~" * dtype.hasobject + format_size(nbytes),
        _chunks(layouts),
        _either(", ".join(stage.name for stage in each.filters) or "-" for each in layouts),
        _either("fallback" if each.storage == "fallback" else "direct" for each in layouts),
        forecast.decodes,
    ]
    return cells, [*notes, *_contents(dtype, layouts), *forecast.advice()]


def _contents(dtype: Any, layouts: list[Layout]) -> Iterator[str]:
    if names := dtype.names:
        shown = ", ".join(f"{name} ({_type_name(dtype[name])})" for name in names[:_MEMBERS_SHOWN])
        more = len(names) - _MEMBERS_SHOWN
        yield f"member= picks from {shown}{f', and {more} more' * (more > 0)}."
    if packings := list(dict.fromkeys(each.packing for each in layouts if each.packing)):
        first, others = packings[0], ", and others in other parts" * (len(packings) > 1)
        units = next((each.notes.units for each in layouts if each.notes), "")
        if first.fault:
            yield f"it cannot be unpacked, as {first}."
        elif first.clock:
            yield f"times, in {units}{others}. unpack=True gives them as datetime64."
        else:
            what = "packed, with" if first.changes_values else "it has"
            yield f"{what} {first}{others}. unpack=True gives the values that those stand for."
    if empty := sum(bool(each.notes and each.notes.empty) for each in layouts):
        yield f"empty in {empty:,} of its parts, where MATLAB has stored its sizes instead."


def _either(texts: Iterable[str]) -> str:
    distinct = sorted(set(texts))
    return " or ".join(distinct) if len(distinct) <= 2 else "various"


def _shape(shapes: list[tuple[int, ...]], names: Sequence[str] = ()) -> str:
    """With a range for each axis whose length varies."""
    if len(set(map(len, shapes))) > 1:
        return "various"
    spans = [(min(each), max(each)) for each in zip(*shapes, strict=True)]
    lengths = [str(low) if low == high else f"{low}-{high}" for low, high in spans]
    if len(names) == len(lengths) and any(names):
        return (
            f"({', '.join(f'{a}: {n}' if a else n for a, n in zip(names, lengths, strict=True))})"
        )
    return f"({', '.join(lengths)}{',' * (len(spans) == 1)})"


def _chunks(layouts: list[Layout]) -> str:
    shapes = [each.chunks for each in layouts if each.chunks]
    if shapes:
        return _shape(shapes) if len(shapes) == len(layouts) else "various"
    return "contiguous" if all(each.storage == "contiguous" for each in layouts) else "-"


def _type_name(dtype: Any) -> str:
    if dtype.subdtype:
        return f"{_type_name(dtype.subdtype[0])} {dtype.subdtype[1]}"
    if dtype.names:
        return "compound"
    if dtype.hasobject:
        element = dtype.metadata["vlen"]
        return "string" if isinstance(element, type) else f"vlen {_type_name(element)}"
    if dtype.kind in "SV":
        return f"{dtype.kind}{dtype.itemsize}"
    return f"{dtype.name} big-endian" if dtype.byteorder == ">" else str(dtype)


def _code(given: list[str], suggested: Suggestion, options: dict[str, str]) -> str:
    # What is printed gets pasted into programs and reports, so it holds no credentials.
    shown = {key: value for key, value in options.items() if not _SECRET.search(key)}
    plain = [re.sub(r"(://)(?:[^/]*@)?([^?]*).*", r"\1\2", each) for each in given]
    hidden = "  # Add your credentials." * (shown != options or plain != given)

    def dataset(fields: str) -> str:
        return (
            f"Dataset({_as_few(plain)!r}, {fields}{f', storage_options={shown!r}' * bool(shown)})"
        )

    lines = [
        "fields = {",
        *(f"    {key!r}: {code}," for key, code in suggested.fields.items()),
        "}",
    ]
    if suggested.shared:
        lines[:0] = suggested.shared.lines(dataset)
    names = "Dataset, Field" if any("Field(" in line for line in lines) else "Dataset"
    imports = [f"from h5prefetch import {names}", *["import numpy as np"] * bool(suggested.shared)]
    return "\n".join([*imports, "", *lines, f"data = {dataset('fields')}{hidden}"])


def _as_few(files: list[str]) -> str | list[str]:
    """The glob that a shell has expanded, if one gives exactly these files."""
    if len(files) == 1:
        return files[0]
    start = os.path.commonprefix(files).rstrip(string.digits)  # noqa: RUF071
    end = os.path.commonprefix([each[len(start) :][::-1] for each in files])[::-1]  # noqa: RUF071
    pattern = f"{start}*{end.lstrip(string.digits)}"
    return pattern if sorted(glob.glob(pattern)) == sorted(files) else files


def _paragraph(text: str) -> None:
    width = max(40, shutil.get_terminal_size().columns)
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    print("\n" + wrapper.fill(printable(text)))
