"""Answers questions about files. Everything here blocks, and runs off the event loop."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from itertools import filterfalse

import msgspec

from h5prefetch.errors import ChangedError, TouchedError, UnsupportedError, UsageError
from h5prefetch.hdf5.catalog import Catalog, Match
from h5prefetch.hdf5.gate import refusal
from h5prefetch.model import limits
from h5prefetch.model.conversion import as_read
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.names import CONTENTS
from h5prefetch.model.selection import Span, View
from h5prefetch.model.urls import is_url
from h5prefetch.planner import tuning
from h5prefetch.planner.geometry import conversion_of
from h5prefetch.planner.table import Table
from h5prefetch.planner.window import Lane
from h5prefetch.storage.remote.files import active
from h5prefetch.storage.rights import Rights, User
from h5prefetch.storage.stamps import changed, file_ids, is_current, open_stamped
from h5prefetch.wire import protocol

Progress = Callable[[int, int], None]


class Lookups:
    """For one client, whom the catalog serves."""

    def __init__(self, catalog: Catalog, pass_bytes: int, named: bool) -> None:
        """`named` says that the disk cache is a named folder, which other nodes may share."""
        self._catalog, self._named = catalog, named
        self._block_bytes = min(tuning.BLOCK_BYTES, pass_bytes)

    def describe(self, lookup: protocol.Lookup, progress: Progress) -> protocol.Described:
        return described(self._find(lookup, progress))

    def attributes(self, lookup: protocol.Lookup, name: bytes) -> protocol.Attributes:
        _check_paths(lookup)
        found = self._catalog.attributes(lookup.files, lookup.patterns, name, lookup.cwd)
        return as_attributes(found)

    def attribute_files(self, request: protocol.Open) -> list[Stamp]:
        """Raises if the values are no longer those that the client has."""
        stamps = []
        for known in request.attributes:
            lookup = known.lookup
            _check_paths(lookup)
            stamps += self._catalog.attribute_files(
                lookup.files, lookup.patterns, known.name, lookup.cwd
            )
            if self.attributes(lookup, known.name).digest != known.digest:
                what = "offsets" if known.name == CONTENTS else "attribute"
                shown = lookup.patterns[0] if known.name == CONTENTS else known.name
                raise _outdated(f"{what} {os.fsdecode(shown)!r}")
        return stamps

    def lanes(self, request: protocol.Open, progress: Progress) -> list[Lane]:
        lanes = []
        shared = self._named and (request.world_size > 1 or request.fills)
        for field in request.fields:
            if field.files >= len(request.files):
                raise UsageError("a field names a list of files that the request does not have")
            if any(isinstance(pick, Span) and pick.step == 0 for pick in field.view.select):
                raise UsageError("a field selects a slice whose step is zero; give a nonzero step")
            files = request.files[field.files]
            lookup = protocol.Lookup(files, field.patterns, request.cwd, field.storage)
            matches = self._find(lookup, progress)
            if _digest(matches) != field.digest:
                raise _outdated(f"{matches[0].layout}, or another part of that field,")
            layouts = [match.layout for match in matches]
            layouts, views = as_read(layouts, field.view, field.readings, field.reading)
            plain = (a for a, view in zip(layouts, views, strict=True) if view is field.view)
            _check_rows(list(plain), field.view)
            table = Table(layouts, views, field.boxes, self._block_bytes, shared)
            _check_table(table)
            lanes.append(
                Lane(
                    table, field.sample_items, field.sample_bytes, field.reused, field.repeat_edges
                )
            )
        return lanes

    def open_file(self, path: bytes) -> int:
        """A descriptor to read a local file through, which is the caller's."""
        _check_path(path)
        stamp = self._catalog.stamp(path)
        try:
            return open_stamped(stamp)
        except OSError as error:
            raise (refusal(path, error) if is_current(stamp) else changed(stamp)) from None

    def _find(self, lookup: protocol.Lookup, progress: Progress) -> list[Match]:
        _check_paths(lookup)
        return self._catalog.describe(lookup.files, lookup.patterns, lookup.cwd, progress)


def described(matches: list[Match]) -> protocol.Described:
    kinds: dict[protocol.Kind, int] = {}
    numbers = []
    for _, _, layout in matches:
        stored = layout.shape, layout.dtype, layout.chunks, layout.element_bytes
        kind = protocol.Kind(*stored, layout.packing, layout.notes)
        numbers.append(kinds.setdefault(kind, len(kinds)))
    files, names = [match.file for match in matches], [match.name for match in matches]
    stamps = (stamp for _, _, layout in matches for stamp in (layout.file, *layout.depends))
    inodes = file_ids(stamps)
    return protocol.Described(_digest(matches), list(kinds), numbers, files, names, inodes)


def as_attributes(found: list[tuple[int, bytes, bytes]]) -> protocol.Attributes:
    files, names, packed = map(list, zip(*found, strict=True))
    digest = hashlib.blake2b(protocol.encode(found), digest_size=16).digest()
    return protocol.Attributes(digest, files, names, packed)


def verify(stamps: list[Stamp], guest: User | None) -> None:
    """Raises if a file has changed, or if its folder has been closed to the guest."""
    for stamp in stamps:
        if not is_current(stamp):
            raise changed(stamp)
    if guest:
        with contextlib.closing(Rights(guest)) as rights:
            if not all(is_url(stamp.path) or rights.reaches(stamp.path) for stamp in stamps):
                raise TouchedError  # The client opens its files again, and is told which.


def _check_rows(layouts: list[Layout], view: View) -> None:
    """Only a slice that runs backwards is spelled out in memory, position by position."""
    if not any(isinstance(pick, Span) and (pick.step or 1) < 0 for pick in view.select):
        return
    for layout in {(layout.shape, layout.dtype): layout for layout in layouts}.values():
        conversion = conversion_of(layout, view)
        picks = conversion.resolve(view.axes, view.select, layout.shape, layout).picks
        backwards = (pick for pick in picks if isinstance(pick, range) and pick.step < 0)
        if max(map(len, backwards), default=0) > limits.REVERSED_LENGTH:
            raise UnsupportedError(
                f"select reverses more than {limits.REVERSED_LENGTH:,} positions of {layout}, "
                "which is the limit; reverse it in a transform"
            )


def _check_table(table: Table) -> None:
    for count, most, noun in (
        (table.chunks, limits.FIELD_CHUNKS, "chunks"),
        (table.units, limits.FIELD_UNITS, "groups of chunks that are decoded together"),
    ):
        if count > most:
            part = max(table.parts, key=lambda part: part.geometry.units)
            raise UnsupportedError(
                f"the field of {part.layout} declares {count:,} {noun}, and the limit is "
                f"{most:,}; resize it to what has been written, or store it in larger chunks"
            )
    if max(kind.columns for kind in table.geometries) > limits.ROW_CHUNKS:
        part = max(table.parts, key=lambda part: part.geometry.columns)
        raise UnsupportedError(
            f"one sample of {part.layout} spans {part.geometry.columns:,} chunks, and the "
            f"limit is {limits.ROW_CHUNKS:,}; select less of it, or choose another axis"
        )


def _outdated(name: str) -> ChangedError:
    return ChangedError(
        f"{name} has changed since this loader began; make a new Loader to read it anew"
    )


def _digest(matches: list[Match]) -> bytes:
    """It stays the same when a file is only touched, so that its loaders can open it again."""
    digest = hashlib.blake2b(digest_size=16)
    for file, name, layout in matches:
        outlines = [stamp.outline for stamp in (layout.file, *layout.depends)]
        digest.update(protocol.encode((file, name, outlines, _unstamped(layout))))
    return digest.digest()


def _unstamped(layout: Layout) -> Layout:
    replace = msgspec.structs.replace
    boxes = [replace(box, source=_unstamped(box.source)) for box in layout.boxes]
    return replace(layout, file=layout.file.path, depends=(), boxes=boxes)


def _check_paths(lookup: protocol.Lookup) -> None:
    """Also takes up the credentials that its URLs are to be opened with."""
    active().use(lookup.storage)
    for path in (*filterfalse(is_url, lookup.files), lookup.cwd):
        _check_path(path)


def _check_path(path: bytes) -> None:
    if not path.startswith(b"/") or b"\0" in path:
        raise UsageError(f"{path!r} is not an absolute path")
