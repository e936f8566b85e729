"""What a user asked for, and what the daemon has found of it."""

import dataclasses

import msgspec
from msgspec.structs import replace

from h5prefetch.dataset import casts
from h5prefetch.dataset.fields import Attr, Field, Leaf, encode_name
from h5prefetch.dataset.offsets import Offsets
from h5prefetch.dataset.parts import Parts
from h5prefetch.errors import DamagedError, MissingDatasetError, UnsupportedError, UsageError
from h5prefetch.model import values
from h5prefetch.model.arrays import Array
from h5prefetch.model.names import CONTENTS, EXAMPLES
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that a user gave to `Dataset`, with globs expanded."""

    leaves: list[Leaf]
    lookups: dict[Field | Attr, protocol.Lookup]
    episodes: Array | None
    length: int | None


class Findings:
    def __init__(self, recipe: Recipe, connection: Connection) -> None:
        self._recipe, self._connection = recipe, connection
        self._described: dict[protocol.Lookup, protocol.Described] = {}
        self._offsets: dict[protocol.Lookup, Offsets] = {}
        self.known: list[protocol.KnownAttribute] = []
        """The values that the client holds, whose files the daemon has to watch."""
        self.parts: dict[Field, Parts] = {}
        self.attributes: dict[Attr, protocol.Attributes] = {}
        for leaf, lookup in recipe.lookups.items():
            if isinstance(leaf, Attr):
                self.attributes[leaf] = self._values(lookup, encode_name(leaf.name))
            else:
                self.parts[leaf] = self._parts(leaf, lookup)

    def _parts(self, field: Field, lookup: protocol.Lookup) -> Parts:
        if (found := self._described.get(lookup)) is None:
            found = self._connection.request(protocol.Describe(lookup), protocol.Described)
            self._described[lookup] = found
        offsets = None
        if field.offsets is not None:
            own = msgspec.structs.replace(lookup, patterns=field.offsets)
            if (offsets := self._offsets.get(own)) is None:
                offsets = self._offsets[own] = Offsets(own, self._values(own, CONTENTS))
        parts = Parts(field, lookup, found, offsets)
        if field.unpack and found.unusable:
            part, packing = found.unusable
            raise UnsupportedError(
                f"{parts.name(part)} cannot be unpacked, as {packing}; mend them, or leave out "
                "unpack="
            )
        _check_text(parts, self._connection)
        floats = field.dtype is not None and field.dtype.kind in "fc"
        if found.packed and field.unpack is None and floats:
            part, packing = found.packed
            raise UsageError(
                f"packed data would be cast as it is stored: {parts.name(part)} has {packing}. "
                f"Give {field} unpack=True for the values that those stand for, or unpack=False "
                "if the stored ones are meant"
            )
        return parts

    def _values(self, lookup: protocol.Lookup, name: bytes) -> protocol.Attributes:
        found = self._connection.request(protocol.GetAttributes(lookup, name), protocol.Attributes)
        self.known.append(protocol.KnownAttribute(lookup, name, found.digest))
        return found


def _check_text(parts: Parts, connection: Connection) -> None:
    """Refuse to read text as numbers if none of a few values is one."""
    # A selection may take just the numbers from a table of text.
    if (wanted := parts.field.dtype) is None or parts.field.select or parts.field.member:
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
