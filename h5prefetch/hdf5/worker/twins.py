"""Describes a file by its likeness to the one before, which takes a tenth of HDF5's time.

A folder with a file for each sample mostly holds files that differ only in their values. If every
byte outside the contiguous datasets is the same, then so is all that HDF5 would say of them.
"""

from typing import Any

import msgspec
from h5py import h5d, h5o

from h5prefetch.hdf5.requests import Emit, Found
from h5prefetch.hdf5.worker import library
from h5prefetch.hdf5.worker.files import Files
from h5prefetch.hdf5.worker.scope import Scope
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.storage.local import read_once

_MOST_OBJECTS = 64
_MOST_METADATA_BYTES = 64 << 10
_TRIES = 2
"""Learning a file's structure is wasted where files differ, so it is given up after a few."""


class Twins:
    """For the files of one request, which all get the same query."""

    def __init__(self, files: Files, emit: Emit) -> None:
        self._files, self._emit = files, emit
        self._frames: list[bytes] = []
        """The first two of the last file that HDF5 was asked about."""
        self._model: Found | None = None
        self._metadata: dict[int, bytes] = {}
        self._tries = _TRIES

    def pass_on(self, frame: Any) -> None:
        """Emit what HDF5 says of a file, and keep it as a model for the next."""
        if len(self._frames) < 2:
            self._frames.append(bytes(frame))
        self._emit(frame)

    def answer(self, number: int, path: bytes, scope: Scope) -> bool:
        """Emit the file's matches, if it is a twin of the model."""
        frames, self._frames = self._frames, []
        try:
            if len(frames) == 1 and self._tries:
                self._learn(msgspec.msgpack.decode(frames[0], type=Found))
            if (
                self._model is None
                or (file := scope.stamp(path)).size != self._model.stamps[0].size
            ):
                return False
            if (
                read_once(file, [(at, len(data)) for at, data in self._metadata.items()])
                != self._metadata
            ):
                return False
        except library.FAULTS:
            return False  # The usual path will say what is wrong.
        found = Found(number, stamps=[file])
        for pattern, name, layout in self._model.layouts:
            found.layouts.append((pattern, name, msgspec.structs.replace(layout, file=file)))
        self._emit(msgspec.msgpack.encode(found))
        return True

    def _learn(self, found: Found) -> None:
        self._tries -= 1
        self._model = None
        alone = len(found.stamps) == 1 and found.settled and not found.branches
        if alone and found.layouts and all(_is_plain(layout) for _, _, layout in found.layouts):
            self._metadata = read_once(found.stamps[0], self._gaps(found.stamps[0]))
            self._model = found if self._metadata else None

    def _gaps(self, file: Stamp) -> list[tuple[int, int]]:
        """The start and length of every run of bytes that is not a dataset's values."""
        opened, names = self._files.file(file), []

        def count(name: bytes) -> Any:
            names.append(name)
            return len(names) > _MOST_OBJECTS or None

        h5o.visit(opened, count)  # A dataset past the limit counts as metadata.
        objects = (h5o.open(opened, name) for name in names)
        datasets = [each for each in objects if isinstance(each, h5d.DatasetID)]
        values = sorted((each.get_offset() or 0, each.get_storage_size()) for each in datasets)
        gaps, end = [], 0
        for start, size in [*(run for run in values if all(run)), (file.size, 0)]:
            if start < end:
                return []
            gaps.append((end, start - end))
            end = start + size
        gaps = [gap for gap in gaps if gap[1]]
        return gaps if sum(size for _, size in gaps) <= _MOST_METADATA_BYTES else []


def _is_plain(layout: Layout) -> bool:
    return layout.storage == "contiguous" and not (layout.depends or layout.opened_as or layout.cwd)
