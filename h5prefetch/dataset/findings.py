"""What a user asked for, and what the daemon has found of it."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

import msgspec
import numpy as np
from msgspec.structs import replace

from h5prefetch.conventions import anndata, netcdf
from h5prefetch.conventions.meaning import ASKED, Dimension, Meaning, Question
from h5prefetch.dataset import casts, coordinates
from h5prefetch.dataset.fields import Attr, Field, Leaf, encode_name
from h5prefetch.dataset.parts import Offsets, Parts
from h5prefetch.dataset.sorts import Agreement, Description
from h5prefetch.dataset.translation import Translation, translate
from h5prefetch.errors import (
    ChangedError,
    DamagedError,
    MissingDatasetError,
    UnsupportedError,
    UsageError,
)
from h5prefetch.model import values
from h5prefetch.model.arrays import Array
from h5prefetch.model.names import CONTENTS, EXAMPLES
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection

_MEANING = msgspec.msgpack.Decoder(Meaning)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that a user gave to `Dataset`, with globs expanded."""

    leaves: list[Leaf]
    lookups: dict[Field | Attr, protocol.Lookup]
    episodes: Array | None
    length: int | None


class Findings:
    def __init__(
        self, recipe: Recipe, connection: Connection, agreements: Mapping[Leaf, Agreement]
    ) -> None:
        """A field with an agreement has to match those of other datasets."""
        self._connection = connection
        self._described: dict[protocol.Lookup, protocol.Described] = {}
        self._offsets: dict[protocol.Lookup, Offsets] = {}
        self.known: list[protocol.KnownAttribute] = []
        """The values that the client holds, whose files the daemon has to watch."""
        self.parts: dict[Field, Parts] = {}
        self.attributes: dict[Attr, protocol.Attributes] = {}
        fields = {f: each.files for f, each in recipe.lookups.items() if isinstance(f, Field)}
        self._compares = bool(agreements) or len(set(fields.values())) > 1
        """Whether even a field of one part has others to agree with."""
        agreed = {field: agreements.get(field) or Agreement() for field in fields}
        for leaf, lookup in recipe.lookups.items():
            if isinstance(leaf, Attr):
                self.attributes[leaf] = self._values(lookup, encode_name(leaf.name))
            else:
                self.parts[leaf] = self._parts(leaf, lookup, agreed[leaf])
        for one, other in combinations((field for field in fields if agreed[field].axes), 2):
            if fields[one] != fields[other]:
                coordinates.check_orders(agreed[one], agreed[other])

    def _parts(self, field: Field, lookup: protocol.Lookup, agreement: Agreement) -> Parts:
        found = self.find(field, lookup)
        how = translate(field, found, agreement)
        if how.columns is not None:
            return self._matrix(field, lookup, found, how)
        offsets = field.offsets and self._offsets_at(replace(lookup, patterns=field.offsets))
        parts = Parts(field, found, how, offsets or None)
        _check_text(parts, self._connection)
        if parts.view.unpack and parts.dtype.kind == "M" and not _are_usual_dates(found, how):
            _check_times(parts, self._connection)
        return parts

    def _matrix(
        self, field: Field, lookup: protocol.Lookup, found: Description, how: Translation
    ) -> Parts:
        assert how.columns is not None
        offsets = self._offsets_at(_within(lookup, anndata.OFFSETS))
        parts, own = Parts(field, found, how, offsets), _within(lookup, anndata.COLUMNS)
        columns = Description(own, self._describe(own))
        parts.column_parts = Parts(field, columns, how.of_columns(columns), offsets)
        shapes = how.columns.shapes[parts.kind]
        for part in np.flatnonzero(offsets.rows != shapes[:, 0])[:1].tolist():
            raise DamagedError(
                f"{parts.name(part)} has the shape {shapes[part].tolist()}, but offsets for "
                f"{offsets.rows[part]:,} rows; restore the file from a copy"
            )
        return parts

    def find(self, field: Field, lookup: protocol.Lookup) -> Description:
        """What the files say of a field's parts, before any of it is judged."""
        member = ""
        try:
            described = self._describe(lookup)
        except MissingDatasetError:
            if not (member := self._values_member(lookup)):
                raise
            described = self._describe_groups(lookup, member)
            lookup = _within(lookup, member)
        named = any(isinstance(axis, str) for axis in field.axes)
        question = Question(
            field.axes,
            rows=named or field.continuous or field.period is not None,
            rest=self._compares or bool(field.labels) or len(described.kind) > 1 or not field.axes,
        )
        wanted = member or named or field.labels or field.period
        if not (wanted or self._says_more(field, lookup, described)):
            return Description(lookup, described, member=member)
        meanings = self._meanings(lookup, described, question, range(len(described.kind)))

        @functools.cache
        def long_labels() -> dict[bytes, bytes]:
            lacking = {
                each.digest: part
                for part, meaning in enumerate(meanings)
                for each in _dimensions(meaning)
                if each.digest and not each.labels
            }
            parts = sorted(set(lacking.values()))
            again = self._meanings(lookup, described, replace(question, long=True), parts)
            found = {each.digest: each.labels for one in again for each in _dimensions(one)}
            if not lacking.keys() <= found.keys():
                raise _changed()
            return found

        return Description(lookup, described, meanings, member, long_labels)

    def _describe(self, lookup: protocol.Lookup) -> protocol.Described:
        if lookup not in self._described:
            request = protocol.Describe(lookup)
            self._described[lookup] = self._connection.request(request, protocol.Described)
        return self._described[lookup]

    def _describe_groups(self, lookup: protocol.Lookup, member: str) -> protocol.Described:
        try:
            return self._describe(_within(lookup, member))
        except MissingDatasetError:
            for part, meaning in self._ask(lookup, Question()).items():
                if meaning.member != member:
                    file, path = (each.decode(errors="replace") for each in part)
                    raise UsageError(
                        f"{path!r} is a group that stands for an array in the first file, but is "
                        f"stored in another way in {file}; give each way a Dataset of its own, and "
                        "join those with concat"
                    ) from None
            raise

    def _values_member(self, lookup: protocol.Lookup) -> str:
        """If the first file has groups there that stand for arrays."""
        try:
            found = self._ask(replace(lookup, files=lookup.files[:1]), Question())
        except MissingDatasetError:
            return ""
        return next(iter(found.values())).member

    def _says_more(self, field: Field, lookup: protocol.Lookup, found: protocol.Described) -> bool:
        """Whether the files could say more of the parts than their descriptions do."""
        if any(kind.notes and kind.notes.labelled for kind in found.kinds):
            return True
        if not anndata.may_belong(b"/" + found.name[0], field.offsets is not None):
            return False
        return self._meanings(lookup, found, Question(), [0]) != [Meaning()]

    def _meanings(
        self,
        lookup: protocol.Lookup,
        found: protocol.Described,
        question: Question,
        parts: Iterable[int],
    ) -> list[Meaning]:
        keys = [(lookup.files[found.file[part]], found.name[part]) for part in parts]
        names = tuple({name: None for _, name in keys})
        files = tuple({file: None for file, _ in keys})
        asked = replace(lookup, files=files, patterns=names if len(keys) == 1 else lookup.patterns)
        answers = self._ask(asked, question)
        if not answers.keys() >= set(keys):
            raise _changed()
        return [answers[key] for key in keys]

    def _ask(
        self, lookup: protocol.Lookup, question: Question
    ) -> dict[tuple[bytes, bytes], Meaning]:
        """By file and path. The part's own description covers its file, so nothing is watched."""
        request = protocol.GetAttributes(lookup, ASKED + msgspec.msgpack.encode(question))
        found = self._connection.request(request, protocol.Attributes)
        decode = functools.cache(_MEANING.decode)
        answers = zip(found.file, found.name, found.packed, strict=True)
        return {(lookup.files[file], name): decode(packed) for file, name, packed in answers}

    def _offsets_at(self, lookup: protocol.Lookup) -> Offsets:
        if lookup not in self._offsets:
            self._offsets[lookup] = Offsets(lookup, self._values(lookup, CONTENTS))
        return self._offsets[lookup]

    def _values(self, lookup: protocol.Lookup, name: bytes) -> protocol.Attributes:
        found = self._connection.request(protocol.GetAttributes(lookup, name), protocol.Attributes)
        self.known.append(protocol.KnownAttribute(lookup, name, found.digest))
        return found


def _within(lookup: protocol.Lookup, member: str) -> protocol.Lookup:
    inner = (b"%s/%s" % (each.rstrip(b"/"), member.encode()) for each in lookup.patterns)
    return replace(lookup, patterns=tuple(inner))


def _dimensions(meaning: Meaning) -> Iterator[Dimension]:
    return filter(None, (*meaning.dimensions, meaning.codes))


def _changed() -> ChangedError:
    return ChangedError("the files changed while they were being opened; try again")


def _are_usual_dates(found: Description, how: Translation) -> bool:
    """Whether the field is a coordinate, which has been read, and fits any type of `datetime64`."""
    if (dates := how.row_labels) is None or dates.dtype.kind != "M":
        return False
    meanings = found.meanings or ()
    inside = (dates > np.datetime64("1678")) & (dates < np.datetime64("2262"))
    return all(each.is_coordinate for each in meanings) and bool(inside.all())


def _check_times(parts: Parts, connection: Connection) -> None:
    """By a few values of each part, its first and its last among them."""
    found = connection.request(protocol.GetAttributes(parts.lookup, EXAMPLES), protocol.Attributes)
    for part, packed in zip(range(len(parts)), found.packed, strict=False):
        kind, stored = parts.kinds[parts.kind[part]], np.array(values.unpack(packed).tolist())
        if not (kind.packing and kind.notes and parts.starts[part] < parts.starts[part + 1]):
            continue
        if fault := netcdf.time_fault(stored, kind.packing, kind.notes.units, parts.dtype):
            raise UnsupportedError(
                f"{parts.name(part)} cannot be unpacked, as {fault}; unpack=False gives the "
                "stored values"
            )


def _check_text(parts: Parts, connection: Connection) -> None:
    """Refuse to read text as numbers if none of a few values is one."""
    # A selection may take just the numbers from a table of text.
    if (wanted := parts.field.dtype) is None or parts.view.select or parts.field.member:
        return
    kinds = zip(parts.stored, parts.examples, strict=True)
    if (text := next((kind for kind in kinds if casts.parses(kind[0], wanted)), None)) is None:
        return
    stored, part = text
    file = parts.lookup.files[parts.file[part]]
    first = replace(parts.lookup, files=(file,), patterns=(parts.names[part],))
    try:
        found = connection.request(protocol.GetAttributes(first, EXAMPLES), protocol.Attributes)
    except (MissingDatasetError, DamagedError, UnsupportedError):
        return  # The batch that needs these values will tell.
    why = ""
    for example in values.unpack(found.packed[0]):
        try:
            casts.cast(example, wanted)
        except casts.FAULTS as error:
            why = why or f"{error!s:.200}"
        else:
            return
    if why:
        raise casts.refusal(parts.name(part), stored, wanted, why)
