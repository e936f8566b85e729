"""Opens fields in this process, as a `Dataset` would through a daemon, to see what it would say."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from h5prefetch.cli.folding import Family, matcher
from h5prefetch.conventions import anndata, nwb
from h5prefetch.conventions.meaning import text
from h5prefetch.daemon import lookups
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.fields import Field
from h5prefetch.dataset.findings import Findings, Recipe
from h5prefetch.dataset.sorts import Description, Sorts
from h5prefetch.errors import Error
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.model import values
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection


@dataclass(frozen=True)
class Variable:
    """What one field would name: datasets, or groups that stand for arrays."""

    entry: Family
    """Of the datasets with its values."""
    path: bytes
    sorts: Sorts | None
    """None unless its files say more of it than its description does."""

    @property
    def is_sparse(self) -> bool:
        return self.sorts is not None and self.sorts.is_sparse

    @property
    def names(self) -> list[str]:
        """Of its dimensions."""
        if self.sorts is None:
            return []
        first = self.sorts.all[0]
        return [first.dimension(axis).name for axis in range(len(first.shape))]


class Trials:
    def __init__(self, catalog: Catalog, files: tuple[bytes, ...], cwd: bytes) -> None:
        self._catalog, self.files, self._cwd = catalog, files, cwd
        self._connection = cast(Connection, self)
        self._findings = Findings(Recipe([], {}, None, None), self._connection, {})

    def request(self, request: protocol.Describe | protocol.GetAttributes, _: type) -> Any:
        """As a connection answers."""
        lookup = request.lookup
        if isinstance(request, protocol.Describe):
            matches = self._catalog.describe(lookup.files, lookup.patterns, lookup.cwd)
            return lookups.described(matches)
        found = self._catalog.attributes(lookup.files, lookup.patterns, request.name, lookup.cwd)
        return lookups.as_attributes(found)

    def refusal(self, fields: list[Field]) -> Error | None:
        """What a `Dataset` of these would raise."""
        recipe = Recipe([*fields], {field: self._lookup(field) for field in fields}, None, None)
        try:
            Binding(recipe, self._connection)
        except Error as error:
            return error
        return None

    def attribute(self, path: bytes, name: bytes) -> Any:
        """In the first file. None if it is not there."""
        with contextlib.suppress(Error):
            found = self._catalog.attributes(self.files[:1], [path], name, self._cwd)
            return values.unpack(found[0][2])
        return None

    def is_index(self, path: bytes) -> bool:
        """Whether it holds the row ends of an NWB column."""
        types = (self.attribute(path, name.encode()) for name in nwb.TYPE_ATTRIBUTES)
        return path.endswith(nwb.index_of(b"")) and nwb.INDEX in map(text, types)

    def variables(self, entries: list[Family]) -> list[Variable]:
        """Those that every file has, without the other members of groups that stand for arrays."""
        names = [found.listed.name for entry in entries for found in entry.found]
        usable = (entry for entry in entries if self._is_usable(entry, names))
        found = [self._variable(entry) for entry in usable]
        groups = {each.path for each in found if each.path != each.entry.pattern}
        return [v for v in found if v.path in groups or os.path.dirname(v.path) not in groups]

    def _is_usable(self, entry: Family, names: list[bytes]) -> bool:
        """Whether its pattern gives exactly these datasets, and some in each file."""
        files = {each.file for each in entry.found}
        if len(entry.layouts) < len(entry.found) or len(files) < len(self.files):
            return False
        matches = matcher(entry.pattern).fullmatch
        return b"*" not in entry.pattern or sum(map(bool, map(matches, names))) == len(entry.found)

    def _variable(self, entry: Family) -> Variable:
        for path in self._paths(entry):
            with contextlib.suppress(Error):
                field = Field(path, axis=None, by_position=True)
                found = self._find(field)
                if found.meanings and (path == entry.pattern or self._is_group(entry, found)):
                    return Variable(entry, path, Sorts(field, found))
        return Variable(entry, entry.pattern, None)

    def _paths(self, entry: Family) -> Iterator[bytes]:
        group, name = os.path.split(entry.pattern)
        if name.decode(errors="replace") in anndata.VALUE_MEMBERS and group.strip(b"/"):
            yield group
        if anndata.may_belong(entry.pattern, False) or any(
            layout.notes and layout.notes.labelled for layout in entry.layouts
        ):
            yield entry.pattern

    def _is_group(self, entry: Family, found: Description) -> bool:
        said = (each.matrix or each.member != anndata.VALUES for each in found.meanings or ())
        return os.fsencode(found.member) == os.path.basename(entry.pattern) and all(said)

    def _find(self, field: Field) -> Description:
        return self._findings.find(field, self._lookup(field))

    def _lookup(self, field: Field) -> protocol.Lookup:
        return protocol.Lookup(self.files, field.patterns, self._cwd)
