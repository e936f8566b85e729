"""Datasets opened for reading through HDF5.

Virtual datasets are put together here. Left to itself, HDF5 holds every source open, and gives the
fill value for any that it cannot open.
"""

import abc
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from h5py import h5d, h5p, h5s, h5t, h5z
from numpy.typing import NDArray

from h5prefetch.chunks.grid import Shape
from h5prefetch.errors import (
    AccessError,
    DamagedError,
    MissingDatasetError,
    MissingFileError,
    MissingPackageError,
    UnsupportedError,
)
from h5prefetch.hdf5.gate import Scope
from h5prefetch.hdf5.requests import Node
from h5prefetch.hdf5.worker import external, library, stored_types
from h5prefetch.hdf5.worker.files import ROOT
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.links import Links
from h5prefetch.hdf5.worker.mappings import Mapping, bounds, read_mappings
from h5prefetch.model import limits
from h5prefetch.model.urls import is_url

_MAX_DEPTH = 16
MISSING = (MissingFileError, MissingDatasetError)
NULL_SPACE = "it has a null dataspace, and so no values; name another dataset"


class OpenDataset(abc.ABC):
    """A dataset that is ready to be read."""

    raw_files: Sequence[external.RawFile] = ()
    growing = False
    """Whether its extent comes from those of other datasets."""

    def __init__(self, node: Node, dataset: Id, creation: Id, shape: Shape | None) -> None:
        if shape is None:
            raise UnsupportedError(NULL_SPACE)
        self.node = node
        self.creation = creation
        self.shape = shape
        self.type = stored_types.analyse(dataset)

    def space(self) -> Id:
        return h5s.create_simple(self.shape) if self.shape else h5s.create(h5s.SCALAR)

    @abc.abstractmethod
    def read(self, sources: "Sources", wanted: Id, places: Id, out: NDArray[Any], as_: Id) -> None:
        """Read the `wanted` elements into their `places` in `out`, as the given type."""


class PlainDataset(OpenDataset):
    """A dataset whose values are in its own file."""

    def __init__(self, node: Node, dataset: Id, creation: Id) -> None:
        super().__init__(node, dataset, creation, dataset.shape)
        self._dataset = dataset

    def read(self, sources: "Sources", wanted: Id, places: Id, out: NDArray[Any], as_: Id) -> None:
        if "hdf5plugin" not in sys.modules and not self.creation.all_filters_avail():
            with contextlib.suppress(ImportError):  # The chunks may have skipped the filter.
                importlib.import_module("hdf5plugin")
        try:
            self._dataset.read(places, wanted, out, as_)
        except OSError:
            self._check_filters()
            raise

    def _check_filters(self) -> None:
        remedy = "hdf5plugin lacks; install that plugin and set HDF5_PLUGIN_PATH for the daemon"
        if "hdf5plugin" not in sys.modules:
            remedy = "h5py lacks; run `pip install hdf5plugin`"
        for stage in library.filters(self.creation):
            if not h5z.filter_avail(stage.id):
                raise MissingPackageError(
                    f"{self.node} needs HDF5 filter {stage.id} ({stage.name or 'unnamed'}), which "
                    f"{remedy}"
                )


class External(OpenDataset):
    """A dataset whose values, or references to variable-length ones, are in raw files."""

    def __init__(self, node: Node, dataset: Id, creation: Id, scope: Scope) -> None:
        super().__init__(node, dataset, creation, dataset.shape)
        self.raw_files, self._folder = external.locate(scope, node, creation)
        self._stored = dataset.get_type().copy()
        if self.type.dtype.hasobject and (is_url(node.file.path) or scope.gate.has_guest):
            raise UnsupportedError(
                "its variable-length values are in external files; read it from a local path, "
                "with a daemon of your own"
            )

    def read(self, sources: "Sources", wanted: Id, places: Id, out: NDArray[Any], as_: Id) -> None:
        if not self.type.dtype.hasobject:
            external.read(self.raw_files, self._stored, wanted, places, out, as_)
            return
        # To follow references, HDF5 has to open the files by name. All the handles of a dataset
        # must agree on their folder, so this one is not kept.
        access = h5p.create(h5p.DATASET_ACCESS)
        access.set_efile_prefix(self._folder)
        try:
            dataset = h5d.open(sources.files.file(self.node.file), self.node.path, access)
        except KeyError:
            # The user has it open in this process, so their rules hold.
            dataset = sources.files.object(self.node)
        dataset.read(places, wanted, out, as_)


class Virtual(OpenDataset):
    """A dataset whose values are those of other datasets."""

    def __init__(self, node: Node, dataset: Id, creation: Id, sources: "Sources") -> None:
        self.mappings, shape, self.growing = read_mappings(
            dataset, creation, lambda *source: sources.measure(node, *source)
        )
        super().__init__(node, dataset, creation, shape)
        space = self.space()
        for mapping in self.mappings:
            mapping.virtual.extent_copy(space)
        boxes = np.array([bounds(mapping.virtual) for mapping in self.mappings], np.int64)
        self._boxes = boxes.reshape(len(self.mappings), 2, len(shape))
        self._found: dict[int, tuple[Node, Id]] = {}
        """By mapping: its source, and the selection there."""

    def read(self, sources: "Sources", wanted: Id, places: Id, out: NDArray[Any], as_: Id) -> None:
        self._fill(places, out, as_)
        for number in self._near(wanted):
            mapping = self.mappings[number]
            share = library.project(wanted, places, mapping.virtual)
            if share.get_select_npoints():
                with sources.deeper(self.node):
                    if number not in self._found:
                        source = sources.mapped(self.node, mapping.file, mapping.path)
                        self._found[number] = source.node, self.selection(mapping, source)
                    node, selection = self._found[number]
                    part = library.project(mapping.virtual, selection, wanted)
                    sources.open(node).read(sources, part, share, out, as_)
        sources.keep(self)  # Its mappings cost more to read again than its sources to open.

    def selection(self, mapping: Mapping, source: OpenDataset) -> Id:
        """What a mapping takes from its source."""
        selection = source.space()
        fits = mapping.source is not None
        if mapping.source is not None and mapping.source.get_select_type() != h5s.SEL_ALL:
            fits = len(mapping.source.shape) == len(source.shape)
            if fits:
                selection = mapping.source.copy()
                selection.extent_copy(source.space())
        if not fits or selection.get_select_npoints() != mapping.virtual.get_select_npoints():
            raise DamagedError(
                f"its source {source.node} has the shape {source.shape}, which does not fit its "
                "mapping; make the virtual dataset again"
            )
        return selection

    def fill_value(self, as_: Id) -> bytes:
        """In a type of fixed size."""
        if self.creation.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
            return library.fill_value(self.creation, as_)
        return bytes(as_.get_size())

    def _near(self, wanted: Id) -> list[int]:
        first, last = bounds(wanted)
        overlaps = (self._boxes[:, 0] <= last) & (self._boxes[:, 1] >= first)
        return np.flatnonzero(overlaps.all(axis=1)).tolist()

    def _fill(self, places: Id, out: NDArray[Any], as_: Id) -> None:
        """Set what no mapping covers. It is simplest to set everything first."""
        if out.dtype.hasobject:
            if h5t.check_string_dtype(out.dtype):
                value = np.zeros(1, out.dtype)
                self.creation.get_fill_value(value)
                out.reshape(-1)[_flat_indices(places)] = value[0] or b""
            return
        fill = self.fill_value(as_)
        whole = np.dtype((np.void, len(fill)))
        out.reshape(-1).view(np.uint8).view(whole)[_flat_indices(places)] = np.void(fill)


class Sources:
    """Opens datasets for one request, and notes in its scope each file that they use."""

    def __init__(self, links: Links, version: int | None = None) -> None:
        """Datasets stay open for later requests of the same `version`, if one is given."""
        self.scope = links.scope
        self._links = links
        self.files = links.files
        self._version = version
        self._depth = self._nested = 0

    def open(self, node: Node) -> OpenDataset:
        self.scope.use(*node.links, node.file)
        source: OpenDataset = self.files.kept(node.file, (node, self._version)) or self._open(node)
        self.keep(source)
        self.scope.use(*(file.stamp for file in source.raw_files))
        self.scope.growing |= source.growing
        return source

    def keep(self, source: OpenDataset) -> None:
        """Make `source` the last of the open datasets to be closed."""
        if self._version is not None:
            self.files.keep(source.node.file, (source.node, self._version), source)

    def mapped(self, origin: Node, file: bytes, path: bytes) -> OpenDataset:
        """The source that a mapping of `origin` names."""
        stamp, opened_as = origin.file, origin.opened_as
        if file != b".":
            stamp, opened_as = self.scope.locate(file, origin, b"HDF5_VDS_PREFIX")
        node = self._links.resolve(Node(stamp, opened_as, b"/", ROOT), path)
        if node is None or not isinstance(self.files.object(node), h5d.DatasetID):
            raise MissingDatasetError(
                f"{origin} needs the dataset {os.fsdecode(path)!r} of {os.fsdecode(opened_as)}, "
                "which does not exist; restore it, or make the virtual dataset again"
            )
        return self.open(node)

    def measure(self, origin: Node, file: bytes, path: bytes, probing: bool) -> Shape | None:
        try:
            with self.deeper(origin):
                return self.mapped(origin, file, path).shape
        except MISSING:
            return None
        except AccessError as error:
            # The search for the source after the last one may well pass outside the roots.
            if probing and isinstance(error.__cause__, MissingFileError):
                return None
            raise

    @contextlib.contextmanager
    def deeper(self, origin: Node) -> Iterator[None]:
        """Surrounds the work on a source of `origin`."""
        if self._depth == _MAX_DEPTH:
            raise DamagedError(
                f"the virtual dataset {origin} is among its own sources; make it again"
            )
        self._nested += self._depth > 0
        if self._nested > limits.NESTED_SOURCES:
            raise UnsupportedError(
                f"virtual datasets such as {origin} nest with more than "
                f"{limits.NESTED_SOURCES:,} sources for one read, which is the limit; map the "
                "stored datasets directly"
            )
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _open(self, node: Node) -> OpenDataset:
        dataset = self.files.object(node)
        creation = dataset.get_create_plist()
        if creation.get_layout() == h5d.VIRTUAL:
            return Virtual(node, dataset, creation, self)
        if creation.get_external_count():
            return External(node, dataset, creation, self.scope)
        return PlainDataset(node, dataset, creation)


def _flat_indices(places: Id) -> Any:
    """An index for the selected elements of a flat array."""
    if places.get_select_npoints() == places.get_simple_extent_npoints():
        return slice(None)
    chosen = np.zeros(places.shape, bool)
    for first, last in places.get_select_hyper_blocklist():
        chosen[tuple(map(slice, first, last + 1))] = True
    return chosen.reshape(-1)
