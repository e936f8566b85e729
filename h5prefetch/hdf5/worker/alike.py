"""Describes a dataset by its likeness to one that HDF5 has described.

Datasets in many groups or files mostly differ only in their shapes and in where their values lie.
If the rest of two headers is the same, byte for byte, then so is the rest of what HDF5 would say.
"""

import array
import math
import struct
from collections.abc import Hashable
from typing import Any, NamedTuple

import msgspec

from h5prefetch.conventions import answers
from h5prefetch.hdf5.requests import Node
from h5prefetch.hdf5.worker.describe import describe
from h5prefetch.hdf5.worker.headers import DATASPACE, LAYOUT, UNDEFINED, Headers
from h5prefetch.hdf5.worker.links import Links
from h5prefetch.model import dtypes, limits
from h5prefetch.model.layout import Layout

_MOST_MODELS = 2048
_MOST_KIND_BYTES = 2048
_CONTIGUOUS, _CHUNKED = 1, 2
_EXTENT = struct.Struct("<QQ")
_ATTRIBUTE, _IN_HEAP = struct.Struct("<BBHHH"), struct.Struct("<IQI")
_VARIABLE_LENGTH, _FIXED_CLASSES = 9, (0, 1, 3)
"""Classes of types. The fixed ones are integers, floats and strings."""


class _Header(NamedTuple):
    kind: Hashable
    """All that alike datasets have in common."""
    shape: tuple[int, ...]
    address: int
    """Of contiguous values, or of a B-tree of chunks."""
    size: int | None = None
    """Of contiguous values."""
    chunks: tuple[int, ...] | None = None
    """Where they are no part of the kind."""


class _Model(NamedTuple):
    layout: Layout
    item_bytes: int

    def apply(self, header: _Header, node: Node, end: int) -> Layout | None:
        nbytes, offset = math.prod(header.shape) * self.item_bytes, 0
        if header.size is not None:
            offset = header.address
            if header.size != nbytes or offset + nbytes > end:
                return None
        elif header.chunks and not 0 < math.prod(header.chunks) * self.item_bytes <= nbytes * 1024:
            return None
        if not 0 < nbytes <= limits.AXIS_LENGTH:
            return None
        return msgspec.structs.replace(
            self.layout,
            file=node.file,
            path=node.path,
            shape=header.shape,
            chunks=header.chunks or self.layout.chunks,
            offset=offset,
            depends=node.links,
            address=node.address,
        )


_models: dict[Hashable, _Model] = {}


def describe_quickly(links: Links, node: Node) -> Layout | None:
    """As `describe`, which is asked about the first dataset of each kind."""
    headers = links.files.headers(node.file)
    if headers is None or (header := _split(headers, node.address)) is None:
        return describe(links, node)
    model = _models.get(header.kind)
    if not (model and (layout := model.apply(header, node, headers.end))):
        layout = describe(links, node)
        if layout is None or not _learn(header, node, headers.end, layout):
            return layout
    if header.chunks and (found := headers.chunks(header.address, header.shape, header.chunks)):
        return msgspec.structs.replace(layout, chunk_extents=array.array("q", found).tobytes())
    return layout


def _learn(header: _Header, node: Node, end: int, layout: Layout) -> bool:
    """Whether the layout follows from the header, so that it can be a model."""
    model = _Model(layout, dtypes.decode(layout.dtype).itemsize)
    if not _follows_from_header(layout) or model.apply(header, node, end) != layout:
        return False
    if len(_models) == _MOST_MODELS:
        _models.clear()
    _models[header.kind] = model
    return True


def _follows_from_header(layout: Layout) -> bool:
    """Variable-length values are sampled, and the other storages look at further files."""
    plain = not dtypes.decode(layout.dtype).hasobject
    if layout.notes and (layout.notes.empty or layout.notes.stand_in):
        return False
    return plain and layout.storage in ("contiguous", "chunked")


def _split(headers: Headers, address: int) -> _Header | None:
    if (found := headers.object(address)) is None:
        return None
    messages, attributes = found
    if attributes is None:
        return None
    bodies = dict(messages)
    if len(bodies) != len(messages) or sum(map(len, bodies.values())) > _MOST_KIND_BYTES:
        return None
    try:
        bodies[DATASPACE], shape = _split_space(bodies[DATASPACE])
        bodies[LAYOUT], *where = _split_layout(bodies[LAYOUT], len(shape))
        noted = tuple(filter(None, (_noted(headers, each) for each in attributes)))
    except (LookupError, ValueError, struct.error):
        return None
    return _Header((*bodies.items(), noted), shape, *where)


def _noted(headers: Headers, attribute: bytes) -> Hashable:
    """All of an attribute that a layout's packing and notes can follow from."""
    version, flags, name_size, type_size, space_size = _ATTRIBUTE.unpack_from(attribute)
    start = _ATTRIBUTE.size + (version == 3)
    name = attribute[start : start + name_size - 1].decode(errors="replace")
    if name not in answers.OWN:
        return name if name in answers.LINKS else None
    sizes = [-(-n // 8) * 8 if version == 1 else n for n in (name_size, type_size, space_size)]
    kind, data = attribute[start + sizes[0]] & 0x0F, start + sum(sizes)
    if version > 3 or (version > 1 and flags) or len(attribute) > _MOST_KIND_BYTES:
        raise ValueError("its type lies elsewhere, or it is large")
    if kind == _VARIABLE_LENGTH and len(attribute) - data < 2 * _IN_HEAP.size:
        length, heap, index = _IN_HEAP.unpack_from(attribute, data)
        return attribute[:data], length, headers.heap_object(heap, index)
    if kind not in _FIXED_CLASSES:
        raise ValueError("its value may lie elsewhere")
    return attribute


def _split_space(body: bytes) -> tuple[bytes, tuple[int, ...]]:
    """What is alike, with a byte for each axis to say whether it may grow; and the shape."""
    start, rank, has_limits = {1: 8, 2: 4}[body[0]], body[1], body[2] & 1
    lengths = struct.unpack_from(f"<{rank << has_limits}Q", body, start)
    shape, most = lengths[:rank], lengths[rank:]
    if most == shape:
        return body[:start], shape
    if any(length > limit for length, limit in zip(shape, most, strict=False)):
        raise ValueError("it is larger than it may be")
    return body[:start] + bytes(limit == UNDEFINED for limit in most), shape


def _split_layout(body: bytes, rank: int) -> tuple[bytes, Any, Any, Any]:
    """What is alike, and the last three of a `_Header`."""
    version, storage = body[:2]
    if version >= 3 and storage == _CONTIGUOUS:
        address, size = _EXTENT.unpack_from(body, 2)
        return body[:2], address, size, None
    if version == 3 and storage == _CHUNKED and body[2] == rank + 1:
        address, *chunks = struct.unpack_from(f"<Q{rank}I", body, 3)
        return body[:3] + body[11 + 4 * rank :], address, None, tuple(chunks)
    if version > 3 and storage == _CHUNKED:
        # The flags, the chunk's shape and the type of index.
        return body[: 6 + body[3] * body[4]], 0, None, None
    raise ValueError("its values are in its header or in other datasets")
