"""Answers a `Find` for one file."""

import difflib
import functools
import math
import os
from collections.abc import Iterable

import h5py
import msgspec
import numpy as np
from h5py import h5a, h5d

from h5prefetch.conventions import answers, nwb
from h5prefetch.conventions.meaning import ASKED, Question
from h5prefetch.errors import DamagedError, MissingDatasetError, UnsupportedError
from h5prefetch.hdf5.requests import Branch, Emit, Find, Found, GroupLink, Node
from h5prefetch.hdf5.worker import matching
from h5prefetch.hdf5.worker.alike import describe_quickly
from h5prefetch.hdf5.worker.conventions import Names, OpenItem
from h5prefetch.hdf5.worker.links import Links, spellings
from h5prefetch.hdf5.worker.reads import read_element
from h5prefetch.hdf5.worker.sources import Sources
from h5prefetch.model import values
from h5prefetch.model.names import CONTENTS, EXAMPLES

_MATCHES_A_FRAME = 512
_LARGE_GROUP = 1024
_EXAMPLES = 4


class Finder:
    def __init__(self, request: Find, file: int, links: Links, emit: Emit) -> None:
        self._request = request
        self._links = links
        self._emit = emit
        self._found = Found(file)
        self._names: Names = {}

    def run(self) -> None:
        if (branch := self._request.branch) is not None:
            self._links.scope.use(branch.group.file)
            if branch.marks:
                self._links.scope.gate.marks[branch.group.file.path] = branch.marks
            defer = functools.partial(self._defer, branch.pattern)
            hits = matching.through(
                self._links, branch.group, branch.prefix, branch.links, branch.rest, defer
            )
            self._record(branch.pattern, hits)
        else:
            self._match_patterns()
        self._found.stamps = list(self._links.scope.stamps)
        self._found.settled = self._links.scope.settled
        self._flush()

    def _match_patterns(self) -> None:
        links = self._links
        root = links.files.root(self._request.files[self._found.file], links.scope)
        try:
            if links.files.headers(root.file) is None:
                links.files.file(root.file)
        except DamagedError as error:
            wanted = os.fsdecode(self._request.patterns[0])
            raise DamagedError(f"cannot read {wanted!r}: {error}") from None
        if self._request.explain:
            raise matching.no_match(links, root, self._request.patterns[0])
        for number, pattern in enumerate(self._request.patterns):
            defer = functools.partial(self._defer, number)
            hits = matching.matches(links, root, *matching.start(pattern), defer)
            if not self._record(number, hits) and b"*" not in pattern:
                raise matching.no_match(links, root, pattern)

    def _record(self, pattern: int, hits: Iterable[tuple[bytes, Node]]) -> bool:
        """Whether any of the hits is what the request looks for."""
        attribute, recorded = self._request.attribute, False
        for name, node in hits:
            if attribute == CONTENTS:
                if (contents := self._contents(node)) is None:
                    continue
                self._found.values.append((pattern, name, contents))
            elif attribute is not None:
                self._found.values.append((pattern, name, self._attribute(node, attribute)))
            elif (layout := describe_quickly(self._links, node)) is not None:
                self._found.layouts.append((pattern, name, layout))
            else:
                continue
            recorded = True
            if len(self._found.layouts) + len(self._found.values) == _MATCHES_A_FRAME:
                self._flush()
        return recorded

    def _defer(
        self, pattern: int, group: Node, name: bytes, hits: list[GroupLink], rest: list[bytes]
    ) -> bool:
        if len(hits) < _LARGE_GROUP:
            return False
        marks = self._links.scope.gate.marks.get(group.file.path)
        self._found.branches.append(Branch(pattern, group, name, hits, rest, marks))
        self._flush()
        return True

    def _flush(self) -> None:
        self._emit(msgspec.msgpack.encode(self._found))
        self._found = Found(self._found.file)

    def _examples(self, node: Node) -> bytes:
        """A few values, from the first to the last."""
        if not isinstance(self._links.files.object(node), h5d.DatasetID):
            raise MissingDatasetError(f"{node} is not a dataset")
        source = (sources := Sources(self._links)).open(node)
        count = math.prod(source.shape + source.type.axes)
        found = np.empty(min(count, _EXAMPLES), object)
        for i in range(len(found)):
            found[i] = read_element(sources, source, i * (count - 1) // max(1, len(found) - 1))
        return values.pack(found)

    def _contents(self, node: Node) -> bytes | None:
        """A list of offsets. None if the node is not a dataset."""
        if (item := OpenItem(self._links, node, self._names)).shape is None:
            return None
        if item.shape == (0,):
            return values.pack(np.zeros(1, np.int64))
        if item.dtype.kind not in "iu" or len(item.shape) != 1:
            raise UnsupportedError(
                f"dataset {node} is {item.dtype} of shape {item.shape}; offsets must be a list of "
                "integers: where each row starts, and then where the last one ends"
            )
        return values.pack(nwb.offsets(item) if nwb.is_index(item) else item.values())

    def _attribute(self, node: Node, name: bytes) -> bytes:
        if name == EXAMPLES:
            return self._examples(node)
        if name.startswith(ASKED):
            question = msgspec.msgpack.decode(name.removeprefix(ASKED), type=Question)
            item = OpenItem(self._links, node, self._names)
            return msgspec.msgpack.encode(answers.meaning(item, question))
        opened = self._links.files.object(node)
        attributes = h5py.AttributeManager(h5py.HLObject(opened))
        for spelling in spellings(name):
            if spelling and b"\0" not in spelling and h5a.exists(opened, spelling):
                try:
                    value = attributes[spelling]
                    if isinstance(value, h5py.Empty):
                        raise UnsupportedError("it has a null dataspace, and so no value")
                    return values.pack(value)
                except TypeError as error:
                    raise UnsupportedError(
                        f"attribute {os.fsdecode(name)!r} of {node} cannot be read: {error}"
                    ) from None
        names = [os.fsdecode(each) for each in attributes]
        near = difflib.get_close_matches(os.fsdecode(name), names)
        hint = f"it has {', '.join(map(repr, names[:16])) or 'none'}"
        if near:
            hint = f"did you mean {' or '.join(map(repr, near))}?"
        if self._links.member(node, name) is not None:
            path = os.fsdecode(matching.join(node.path, name))
            hint = f"that is a dataset or a group: read a dataset with Field({path!r}, axis=None)"
        raise MissingDatasetError(f"{node} has no attribute {os.fsdecode(name)!r}; {hint}")
