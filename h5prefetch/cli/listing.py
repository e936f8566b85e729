"""The text of `h5prefetch inspect`: a table, notes on its lines, and code to paste."""

import contextlib
import glob
import os
import re
import shutil
import string
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from h5prefetch.cli import folding, suggestion
from h5prefetch.cli.folding import Entry, Found
from h5prefetch.cli.forecast import Caches, Forecast
from h5prefetch.cli.table import printable, render
from h5prefetch.dataset import files as paths
from h5prefetch.errors import Error
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.hdf5.local import LocalWorker
from h5prefetch.model import dtypes, values
from h5prefetch.model.layout import Layout
from h5prefetch.model.progress import ProgressBar
from h5prefetch.model.sizes import format_size

_HEADER = ("dataset", "shape", "type", "size", "chunks", "filters", "path", "decodes")
_NAMES_SHOWN = 3
_MEMBERS_SHOWN = 64
_SECRET = re.compile("key|secret|token|password|sas|header|credential|account", re.IGNORECASE)


def show(
    given: list[str], path: str | None, axis: int, socket: str | None, options: dict[str, str]
) -> None:
    cwd, catalog = paths.working_directory(), Catalog(LocalWorker())
    files, reach = paths.expand(paths.as_paths(given), cwd, options)
    with paths.reading_here(reach):
        entries = folding.fold(_list(catalog, files, path, cwd))
        groups = suggestion.sparse_groups(entries)
        forms = {group: _sparse_form(catalog, files, group, cwd) for group in groups}
    caches = Caches.of(socket)
    if not entries:
        print("There is no dataset here.")
        return
    notes = _table(entries, len(files), axis, caches)
    for group, form in forms.items():
        notes.setdefault(_sparse_note(form), []).append(os.fsdecode(group))
    for note, names in notes.items():
        more = len(names) - _NAMES_SHOWN
        _paragraph(f"{', '.join(names[:_NAMES_SHOWN])}{f' and {more} more' * (more > 0)}: {note}")
    by_row = [group for group, form in forms.items() if not form.startswith("csc")]
    if fields := suggestion.suggest(entries, len(files), axis, by_row):
        _paragraph("To start from, with the most data whose rows line up:")
        print("\n" + _code(given, fields, options))


def _list(catalog: Catalog, files: tuple[bytes, ...], path: str | None, cwd: bytes) -> list[Found]:
    found: list[Found] = []
    with contextlib.closing(ProgressBar("h5prefetch: opening")) as bar:
        for number, file in enumerate(files):
            listing = catalog.listing(file, os.fsencode(path) if path else None, cwd)
            found += (Found(number, each) for each in listing)
            bar.update(number + 1, len(files))
    return found


def _sparse_form(catalog: Catalog, files: tuple[bytes, ...], group: bytes, cwd: bytes) -> str:
    """What AnnData calls it, if it says."""
    for name in b"encoding-type", b"h5sparse_format":
        with contextlib.suppress(Error):
            form = values.unpack(catalog.attributes(files[:1], [group], name, cwd)[0][2])
            return os.fsdecode(form) if isinstance(form, bytes) else str(form)
    return ""


def _sparse_note(form: str) -> str:
    if form.startswith("csc"):
        return f"a sparse matrix ({form}). It is stored by column, so convert it to CSR first."
    return f"a sparse matrix{form and f' ({form})'}. offsets= reads its rows."


def _table(entries: list[Entry], files: int, axis: int, caches: Caches) -> dict[str, list[str]]:
    """Print it. Gives the notes, each with the datasets that it is about."""
    rows, counted = [], any(len(entry.found) > 1 for entry in entries)
    notes: dict[str, list[str]] = {}
    for entry in entries:
        name, (cells, said) = os.fsdecode(entry.pattern), _report(entry, axis, caches)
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


def _report(entry: Entry, axis: int, caches: Caches) -> tuple[list[str], list[str]]:
    """An entry's cells and its notes, which do not name it so that they can be shared."""
    failures = (each.listed.failure for each in entry.found)
    notes = [f"{f.message.rpartition(' cannot be read: ')[2]}." for f in failures if f][:1]
    if not (layouts := entry.layouts):
        return ["-"] * 5 + ["refused", "-"], notes
    nbytes = sum(map(suggestion.stored_bytes, layouts))
    largest = max(layouts, key=suggestion.stored_bytes)
    forecast, dtype = Forecast(largest, nbytes, axis, caches), dtypes.decode(largest.dtype)
    cells = [
        _shape([each.shape for each in layouts]),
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
        if first.fault:
            yield f"it cannot be unpacked, as {first}."
        else:
            what = "packed, with" if first.changes_values else "it has"
            yield f"{what} {first}{others}. unpack=True gives the values that xarray does."


def _either(texts: Iterable[str]) -> str:
    distinct = sorted(set(texts))
    return " or ".join(distinct) if len(distinct) <= 2 else "various"


def _shape(shapes: list[tuple[int, ...]]) -> str:
    """With a range for each axis whose length varies."""
    if len(set(map(len, shapes))) > 1:
        return "various"
    spans = [(min(each), max(each)) for each in zip(*shapes, strict=True)]
    axes = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
    return f"({axes}{',' * (len(spans) == 1)})"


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


def _code(given: list[str], fields: dict[str, str], options: dict[str, str]) -> str:
    names = (
        "Dataset, Field"
        if any(each.startswith("Field(") for each in fields.values())
        else "Dataset"
    )
    lines = [f"from h5prefetch import {names}", "", "fields = {"]
    lines += [f"    {key!r}: {code}," for key, code in fields.items()]
    # What is printed gets pasted into programs and reports, so it holds no credentials.
    shown = {key: value for key, value in options.items() if not _SECRET.search(key)}
    plain = [re.sub(r"(://)(?:[^/]*@)?([^?]*).*", r"\1\2", each) for each in given]
    call = (
        f"data = Dataset({_as_few(plain)!r}, fields{f', storage_options={shown!r}' * bool(shown)})"
    )
    hidden = "  # Add your credentials." * (shown != options or plain != given)
    return "\n".join([*lines, "}", call + hidden])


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
