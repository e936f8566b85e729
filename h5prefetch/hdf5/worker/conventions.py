"""Shows open files to `h5prefetch.conventions`, through the links and sources that are allowed."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5r, h5s

from h5prefetch.conventions import answers
from h5prefetch.conventions.meaning import Item
from h5prefetch.errors import Error, UnsupportedError
from h5prefetch.hdf5.requests import Node
from h5prefetch.hdf5.worker import library
from h5prefetch.hdf5.worker.files import ROOT
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.links import Links
from h5prefetch.hdf5.worker.reads import read_box
from h5prefetch.hdf5.worker.sources import Sources
from h5prefetch.model import limits
from h5prefetch.model.arrays import Array
from h5prefetch.model.sizes import format_size

_FAULTS = (Error, *library.FAULTS)
"""A hint is never worth another error."""

Names = dict[Node, dict[int, bytes]]
"""The members of groups, by address. Asking HDF5 for an object's name searches the whole file."""


class _Attributes(Mapping[str, Any]):
    """Values are read when they are asked for. One that cannot be, or is null, is empty text."""

    def __init__(self, opened: Id) -> None:
        self._opened, names = opened, list[bytes]()
        h5a.iterate(opened, names.append, order=h5py.h5.ITER_NATIVE)
        self._names = {os.fsdecode(name): name for name in names}
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._read(self._names[name])
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._names else default

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _read(self, name: bytes) -> Any:
        try:
            attribute = h5a.open(self._opened, name)
            if (shape := attribute.shape) is None:
                return ""
            attribute.read(value := np.zeros(shape, attribute.dtype))
        except library.FAULTS:
            return ""
        found: Any = value[()]
        return os.fsdecode(found) if type(found) is bytes else found


class OpenItem(Item):
    def __init__(
        self, links: Links, node: Node, names: Names | None = None, opened: Id = None
    ) -> None:
        self._links, self._node, self._names = links, node, {} if names is None else names
        self._opened = links.files.object(node) if opened is None else opened
        self.path = os.fsdecode(node.path)

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        return (self._opened.shape or ()) if isinstance(self._opened, h5d.DatasetID) else None

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("V1" if self.shape is None else self._opened.dtype)

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        return _Attributes(self._opened)

    def member(self, path: str) -> "OpenItem | None":
        node = self._links.resolve(self._node, os.fsencode(path))
        return None if node is None else OpenItem(self._links, node, self._names)

    def values(self, most: int | None = None) -> Array:
        if (shape := self.shape) is None:
            raise UnsupportedError(f"{self._node} is a group, where a dataset belongs")
        if most is not None and math.prod(shape) > most:
            shape = (1,) * (len(shape) - 1) + (min(most, shape[-1]),)
        if math.prod(shape) * self.dtype.itemsize > limits.OFFSET_BYTES:
            raise UnsupportedError(
                f"{self._node} is larger than {format_size(limits.OFFSET_BYTES)}, the limit for "
                "one part's offsets or labels"
            )
        if not math.prod(shape):
            return np.empty(shape, self.dtype)
        if shape == self.shape and self.dtype.kind in "iuf" and self._opened.get_offset():
            # Contiguous numbers in this very file, which most coordinates are, need no sources.
            self._opened.read(h5s.ALL, h5s.ALL, found := np.zeros(shape, self.dtype))
            return found
        sources = Sources(self._links)
        return read_box(sources, sources.open(self._node), (0,) * len(shape), shape)

    def referent(self, attribute: str) -> "OpenItem | None":
        return self._follow(self.attributes.get(attribute))

    def scales(self) -> "list[OpenItem | None]":
        lists = self.attributes.get("DIMENSION_LIST")
        if not isinstance(lists, np.ndarray) or lists.ndim != 1:
            return []
        found = [self._follow(next(iter(np.ravel(each)), None)) for each in lists]
        # Attributes that were copied from another file lead nowhere, or anywhere.
        return [each if each and "CLASS" in each.attributes else None for each in found]

    def _follow(self, reference: Any) -> "OpenItem | None":
        if not isinstance(reference, h5r.Reference) or not reference:
            return None
        try:
            opened = h5r.dereference(reference, self._opened)
            address = h5g.get_objinfo(opened, b".").objno[0]
        except library.FAULTS:
            return None
        path = self._nearby(address) or h5r.get_name(reference, self._opened) or b"/"
        node = self._node
        found = Node(node.file, node.opened_as, path, address)
        return OpenItem(self._links, found, self._names, opened)

    def _nearby(self, address: int) -> bytes | None:
        """The path of an object that lies beside this one, or beside a group above it."""
        node, folder = self._node, self._node.path
        while folder:
            folder = folder.rpartition(b"/")[0]
            key = Node(node.file, node.opened_as, folder or b"/", ROOT)
            if key not in self._names:
                group = self._links.resolve(key, key.path)
                hard = (m for m in self._links.members(group or key) if m.kind == h5l.TYPE_HARD)
                self._names[key] = {link.address: link.name for link in hard}
            if name := self._names[key].get(address):
                return folder + b"/" + name
        return None


def of_group(links: Links, node: Node, name: str) -> str:
    """What a group stands for, and how to read it. Empty for an ordinary one."""
    with contextlib.suppress(*_FAULTS):
        return answers.group_hint(OpenItem(links, node), name.rstrip("/"))
    return ""


def of_name(links: Links, wanted: str, places: Iterable[tuple[str, Node]]) -> str:
    """What the last word of `wanted` is in the first of `places` that has it."""
    level = wanted.rstrip("/").rpartition("/")[2]
    # People also write `table.x`, `table['x']` and `images@scale`.
    words = [level, re.split(r"[.@:\[]", level)[-1].strip("]'\"")]
    with contextlib.suppress(*_FAULTS):
        for name, node in places:
            for word in filter(None, dict.fromkeys(words)):
                with contextlib.suppress(*_FAULTS):
                    if hint := answers.word_hint(OpenItem(links, node), name, word):
                        return hint
    return ""
