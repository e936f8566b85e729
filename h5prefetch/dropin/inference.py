"""The fields that a user would have declared, worked out from the datasets that are read.

A few datasets are a field each. A family of many, such as a file or a group for each episode, is
one field. Its parts are then all that match its members' pattern, and not those read so far, so
that every worker and epoch names the same field and shares its place in the disk cache.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from h5prefetch.client import ranks
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dropin import views
from h5prefetch.dropin.knowledge import Knowledge
from h5prefetch.dropin.ledger import UnservedError, Why
from h5prefetch.dropin.reads import Family, Read, Shape, Source, shape_of
from h5prefetch.dropin.views import ReadView
from h5prefetch.errors import DaemonError, Error, WaitError
from h5prefetch.model import dtypes
from h5prefetch.model.selection import View
from h5prefetch.system.versions import Version, version_at
from h5prefetch.wire import protocol

Member = tuple[bytes, bytes]
"""A file's real path, and a dataset's path in it."""

_FEW_MEMBERS = 4
_MOST_FILES = 20_000
"""All of a family's files are opened before its first read is served."""
_MOST_FIELDS = 64
"""Each costs the daemon some time for every slot."""


class _Part(NamedTuple):
    number: int
    shape: Shape
    version: Version | None


class InferredParts:
    """What the daemon finds for a lookup."""

    def __init__(self, endpoint: Endpoint, lookup: protocol.Lookup, example: Source) -> None:
        before = list(map(version_at, lookup.files))
        request = protocol.Describe(lookup)
        found = endpoint.ask(lambda connection: connection.request(request, protocol.Described))
        # The daemon has described the version that was there both before and after.
        after = map(version_at, lookup.files)
        versions = [old if old == new else None for old, new in zip(before, after, strict=True)]
        alike = [
            len(kind.shape) == len(example.shape) and dtypes.decode(kind.dtype) == example.dtype
            for kind in found.kinds
        ]
        self.lookup, self.digest = lookup, found.digest
        self.shapes = [found.kinds[kind].shape for kind in found.kind]
        self.members: dict[Member, _Part] = {}
        self.strangers: set[Member] = set()
        for number, (kind, file, name) in enumerate(
            zip(found.kind, found.file, found.name, strict=True)
        ):
            member = lookup.files[file], name
            if alike[kind]:
                self.members[member] = _Part(number, self.shapes[number], versions[file])
            else:
                self.strangers.add(member)
        self.fields: list[InferredField] = []

    def has(self, source: Source) -> bool:
        part = self.members.get((source.file, source.path))
        return part is not None and (part.shape, part.version) == (source.shape, source.version)


class Fit(NamedTuple):
    """How a field delivers a read."""

    nbytes: int
    shape: Shape | None
    """The read's own, if those bytes are just its values."""


class InferredField:
    """Those parts under one view: a field of the daemon's."""

    def __init__(self, parts: InferredParts, view: ReadView, example: Source) -> None:
        self.view, self.dtype = view, dtypes.native(example.dtype)
        self.files = parts.lookup.files
        self.failures, self.refusal = 0, str(Why.REFUSED)
        self._has = parts.has
        self._last: tuple[object, Fit | None] = None, None
        self._patterns, self._digest = parts.lookup.patterns, parts.digest
        self._members, self._first_rows = parts.members, [0]
        for shape in parts.shapes:
            self._first_rows.append(self._first_rows[-1] + view.rows_in(shape))

    def fit(self, read: Read) -> Fit | None:
        """None if the read is not for this field. Reads mostly differ only in their place."""
        key = read.source, [isinstance(p, int) or (len(p), p[-1] - p[0]) for p in read.picks]
        if key != self._last[0]:
            fit = None
            if self._has(read.source) and self.view.suits(read):
                shape = shape_of(read.picks) if self.view.is_exact(read) else None
                fit = Fit(self.view.nbytes(read), shape)
            self._last = key, fit
        return self._last[1]

    def items(self, read: Read) -> list[int]:
        part = self._members[read.source.file, read.source.path].number
        return self.view.items(read, part, self._first_rows[part])

    def request(self, example: Read, planned: bool) -> protocol.Open:
        """To the daemon, each read is a sample."""
        items = 1 if self.view.boxes else len(self.items(example))
        spec = protocol.FieldSpec(
            *(0, self._patterns, self._digest),
            View(self.view.axes, (), dtypes.encode(self.dtype)),
            sample_items=items,
            sample_bytes=self.view.nbytes(example),
            boxes=self.view.boxes,
            reused=self.view.boxes or items > 1,
        )
        request = protocol.Open([self.files], b"/", [spec], planned=planned, hold=1)
        request.rank, request.world_size = ranks.detect() or (0, 1)
        return request


class InferredFields:
    def __init__(self, endpoint: Endpoint, knowledge: Knowledge) -> None:
        self._endpoint, self._knowledge = endpoint, knowledge
        self._seen: defaultdict[Family, dict[Member, None]] = defaultdict(dict)
        self._wide: dict[Family, InferredParts | None] = {}
        """None where the family cannot be one field."""
        self._single: dict[Member, InferredParts | str] = {}
        self._made = 0

    def find(self, read: Read) -> InferredField:
        parts = self._parts(read.source)
        for field in parts.fields:
            if field.fit(read):
                return field
        if (view := views.choose(read)) is None:
            raise UnservedError(Why.INDEX)
        parts.fields.append(InferredField(parts, view, read.source))
        return parts.fields[-1]

    def _parts(self, source: Source) -> InferredParts:
        family, member = source.family, (source.file, source.path)
        if len(members := self._seen[family]) <= _FEW_MEMBERS:
            members |= dict.fromkeys(self._knowledge.loader.get(("members", family), [member]))
        if len(members) > _FEW_MEMBERS:
            wide = self._wide.get(family)
            if family not in self._wide or (wide and not wide.has(source)):
                wide = self._wide[family] = self._widen(source)
            if wide:
                return wide
        single = self._single.get(member)
        if single is None or (isinstance(single, InferredParts) and not single.has(source)):
            single = self._single[member] = self._look_up((source.file,), (source.path,), source)
        if isinstance(single, str):
            raise UnservedError(single)
        return single

    def _widen(self, source: Source) -> InferredParts | None:
        members = self._seen[source.family]
        members[source.file, source.path] = None
        pattern = common_pattern(glob.escape(file) for file, _ in members)
        files = tuple(sorted(islice(glob.iglob(pattern), _MOST_FILES + 1)))
        if not 0 < len(files) <= _MOST_FILES:
            return None
        paths: tuple[bytes, ...] = (common_pattern(path for _, path in members),)
        parts = self._look_up(files, paths, source)
        if isinstance(parts, InferredParts) and parts.strangers:
            if len(files) == 1:
                paths = tuple(path for _, path in parts.members)
            else:
                files = tuple(sorted(set(files) - {file for file, _ in parts.strangers}))
            parts = self._look_up(files, paths, source)
        if isinstance(parts, str) or parts.strangers:
            return None
        self._knowledge.learn(None, ("members", source.family), list(members))
        return parts

    def _look_up(
        self, files: tuple[bytes, ...], paths: tuple[bytes, ...], source: Source
    ) -> InferredParts | str:
        """Or why the source cannot be served."""
        self._made += 1
        if self._made > _MOST_FIELDS:
            return Why.SCATTERED
        try:
            parts = InferredParts(self._endpoint, protocol.Lookup(files, paths, b"/"), source)
        except (DaemonError, WaitError):
            raise
        except Error as error:
            return refusal(error)
        return parts if parts.has(source) else Why.CHANGED


def refusal(error: Exception) -> str:
    return f"{Why.REFUSED}: {error}"


def common_pattern(names: Iterable[bytes]) -> bytes:
    """The names, which have one depth, with a star wherever they differ."""
    levels = zip(*(name.split(b"/") for name in names), strict=True)
    return b"/".join(_level_pattern(set(level)) for level in levels)


def _level_pattern(names: set[bytes]) -> bytes:
    numbered = {re.sub(rb"(?<!\.h)\d+", b"*", name) for name in names}
    extensions = {b"*" + os.path.splitext(name)[1] for name in names}
    return next((each.pop() for each in (names, numbered, extensions) if len(each) == 1), b"*")
