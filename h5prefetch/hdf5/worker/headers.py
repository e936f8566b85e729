"""Reads the plainest of HDF5's structures from the file's bytes, in a tenth of HDF5's time.

That time is most of the cost of data with a file or a group for each sample. Whatever is large,
unusual or unsound gives None, and HDF5 then has the last word. The names are those of the HDF5 file
format specification.
"""

import math
import struct
from collections.abc import Callable
from itertools import product

import imagecodecs

DATASPACE, LAYOUT = 0x01, 0x08
_ATTRIBUTE, _ATTRIBUTE_INFO = 0x0C, 0x15
_LINK_INFO, _LINK, _CONTINUATION, _SYMBOL_TABLE = 0x02, 0x06, 0x10, 0x11
_NO_BEARING = frozenset({0x00, 0x0D, 0x0E, 0x12, 0x16})
"""Padding, comments, times and counts of references."""
_SHARED = 0x02
"""The flag of a message that lies elsewhere."""
UNDEFINED = (1 << 64) - 1

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_FIRST_BYTES = 512
_MOST_BYTES = 64 << 10
_MOST_BLOCKS = 16
"""Of one header, or of one group's names."""
_MOST_GROUPS = 16
_MOST_CHUNKS = 64

_OLD_SUPERBLOCK = struct.Struct("<8sB4xBB9xQ8xQQ8xQ")
_NEW_SUPERBLOCK = struct.Struct("<8sBBBBQQQQ")
_OLD_MESSAGE = struct.Struct("<HHB3x")
_NEW_MESSAGE, _ORDERED_MESSAGE = struct.Struct("<BHB"), struct.Struct("<BHB2x")
_PAIR = struct.Struct("<QQ")
_HEAP = struct.Struct("<5s3xQ8xQ")
_HEAP_OBJECT, _LEAST_HEAP_BYTES = struct.Struct("<H6xQ"), 4096
_NODE = struct.Struct("<6sH")
_SYMBOL = struct.Struct("<QQI20x")
_TREE_START, _MOST_SYMBOLS = 24, 8
_TREE_BYTES = _TREE_START + _MOST_BLOCKS * _PAIR.size
_SYMBOLS_BYTES = _NODE.size + _MOST_SYMBOLS * _SYMBOL.size
_FAULTS = (ValueError, IndexError, OverflowError, OSError, struct.error)

Message = tuple[int, bytes]
"""Its type and its body."""
Object = tuple[list[Message], list[bytes] | None]
"""The messages that bear on values or members, and the attributes if all are in the header."""


class Headers:
    """Of one file. `read(size, offset)` gives fewer bytes where the file ends."""

    def __init__(self, read: Callable[[int, int], bytes], root: int, end: int) -> None:
        self._read = read
        self.root, self.end = root, end
        self._groups: dict[int, dict[bytes, int] | None] = {}

    @classmethod
    def of(cls, read: Callable[[int, int], bytes], size: int) -> "Headers | None":
        try:
            root, end = _superblock(read(_OLD_SUPERBLOCK.size, 0))
        except _FAULTS:
            return None
        return cls(read, root, end) if end <= size else None

    def object(self, address: int) -> Object | None:
        try:
            return self._object(address)
        except _FAULTS:
            return None

    def members(self, address: int) -> dict[bytes, int] | None:
        """The addresses in a small group that has only hard links, by name."""
        if address not in self._groups:
            if len(self._groups) == _MOST_GROUPS:
                self._groups.clear()
            try:
                self._groups[address] = self._members(address)
            except _FAULTS:
                self._groups[address] = None
        return self._groups[address]

    def chunks(self, tree: int, shape: tuple[int, ...], chunk: tuple[int, ...]) -> list[int]:
        """Each offset and size, if a B-tree is one leaf with every chunk, and all are filtered."""
        starts = [range(0, length, step) for length, step in zip(shape, chunk, strict=True)]
        count, entry = math.prod(map(len, starts)), f"<II{len(shape)}Q8xQ"
        found: list[int] = []
        try:
            _expect(count <= _MOST_CHUNKS)
            leaf = self._bytes(tree, _TREE_START + count * struct.calcsize(entry))
            _expect(_NODE.unpack_from(leaf) == (b"TREE\1\0", count))
            entries = struct.iter_unpack(entry, leaf[_TREE_START:])
            for (size, mask, *start, address), wanted in zip(
                entries, product(*starts), strict=True
            ):
                _expect(not mask and tuple(start) == wanted and address + size <= self.end)
                found += address, size
        except _FAULTS:
            return []
        return found

    def heap_object(self, heap: int, index: int) -> bytes:
        """A variable-length value near the start of its heap. Raises ValueError for any other."""
        data, at = self._bytes(heap, _LEAST_HEAP_BYTES), _HEAP_OBJECT.size
        _expect(data.startswith(b"GCOL\1"))
        while at + _HEAP_OBJECT.size <= len(data):
            number, size = _HEAP_OBJECT.unpack_from(data, at)
            at += _HEAP_OBJECT.size
            _expect(number and at + size <= len(data))
            if number == index:
                return data[at : at + size]
            at += -(-size // 8) * 8
        raise ValueError("it lies further on")

    def _members(self, address: int) -> dict[bytes, int] | None:
        messages, _ = self._object(address)
        kinds = dict(messages)
        if _SYMBOL_TABLE in kinds and _LINK_INFO not in kinds:
            return self._symbols(*_PAIR.unpack_from(kinds[_SYMBOL_TABLE]))
        if _LINK_INFO in kinds and _is_compact(kinds[_LINK_INFO], 8):
            return dict(_link(body) for kind, body in messages if kind == _LINK)
        return None

    def _bytes(self, address: int, size: int) -> bytes:
        if (
            size > _MOST_BYTES
            or address + size > self.end
            or len(data := self._read(size, address)) < size
        ):
            raise ValueError("it is too large, or passes the end")
        return data

    def _object(self, address: int) -> Object:
        _expect(address < self.end)
        data = self._read(min(_FIRST_BYTES, self.end - address), address)
        form, start, stop = _prefix(data)
        checked = form is not _OLD_MESSAGE
        if (size := stop + 4 * checked) > len(data):
            data = self._bytes(address, size)
        messages: list[Message] = []
        attributes, apart = [], False
        further: list[tuple[int, int]] = []
        for _ in range(_MOST_BLOCKS):
            _expect(not checked or _has_checksum(data, stop))
            while start + form.size <= stop:
                kind, size, flags = form.unpack_from(data, start)
                start += form.size + size
                if kind in _NO_BEARING:
                    continue
                if flags & _SHARED:
                    raise ValueError("a message lies elsewhere")
                body = data[start - size : start]
                if kind == _CONTINUATION:
                    further.append(_PAIR.unpack_from(body))
                elif kind == _ATTRIBUTE:
                    attributes.append(body)
                elif kind == _ATTRIBUTE_INFO:
                    apart |= not _is_compact(body, 2)
                else:
                    messages.append((kind, body))
            _expect(start <= stop)
            if not further:
                return messages, None if apart else attributes
            data = self._bytes(*further.pop(0))
            _expect(not checked or data.startswith(b"OCHK"))
            start, stop = 4 * checked, len(data) - 4 * checked
        raise ValueError("the header has too many blocks")

    def _symbols(self, tree: int, heap: int) -> dict[bytes, int]:
        leaf = self._bytes(tree, _TREE_BYTES)
        signature, count = _NODE.unpack_from(leaf)
        _expect(signature == b"TREE\0\0" and count <= _MOST_BLOCKS)  # A leaf, of a group.
        signature, size, start = _HEAP.unpack(self._bytes(heap, _HEAP.size))
        _expect(signature == b"HEAP\0")
        names, members = self._bytes(start, size), {}
        for _, node in _PAIR.iter_unpack(leaf[_TREE_START : _TREE_START + count * _PAIR.size]):
            symbols = self._bytes(node, _SYMBOLS_BYTES)
            signature, count = _NODE.unpack_from(symbols)
            _expect(signature == b"SNOD\1\0" and count <= _MOST_SYMBOLS)
            used = symbols[_NODE.size : _NODE.size + count * _SYMBOL.size]
            for name, address, cached in _SYMBOL.iter_unpack(used):
                _expect(cached < 2 and address > 0)  # 2 is a soft link.
                members[names[name : names.index(0, name)]] = address
        return members


def _expect(condition: object) -> None:
    if not condition:
        raise ValueError("the structure is not a plain one")


def _has_checksum(data: bytes, at: int) -> bool:
    right: int = imagecodecs.h5checksum_lookup3(data[:at])
    return data[at : at + 4] == right.to_bytes(4, "little")


def _superblock(data: bytes) -> tuple[int, int]:
    """The root group's address, and the end of all addresses."""
    if data[8] == 0:
        signature, _, *widths, base, end, extra, root = _OLD_SUPERBLOCK.unpack(data)
    else:
        signature, version, *widths, writing, base, extra, end, root = _NEW_SUPERBLOCK.unpack_from(
            data
        )
        _expect(version in (2, 3) and not writing and _has_checksum(data, _NEW_SUPERBLOCK.size))
    # A driver's block or an extension may change what an address means.
    _expect(signature == _SIGNATURE and widths == [8, 8] and base == 0 and extra == UNDEFINED)
    return root, end


def _prefix(data: bytes) -> tuple[struct.Struct, int, int]:
    """The form of a header's messages, and where its first block of them starts and stops."""
    if data[0] == 1:
        return _OLD_MESSAGE, 16, 16 + int.from_bytes(data[8:12], "little")
    flags = data[5]
    _expect(data.startswith(b"OHDR\2") and flags < 0x40)
    at = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10)
    start = at + (1 << (flags & 0x03))
    form = _ORDERED_MESSAGE if flags & 0x04 else _NEW_MESSAGE
    return form, start, start + int.from_bytes(data[at:start], "little")


def _is_compact(info: bytes, counter_bytes: int) -> bool:
    """Whether links or attributes are in the header, as they are when there is no heap for them."""
    heap: int = _PAIR.unpack_from(info, 2 + counter_bytes * (info[1] & 0x01))[0]
    return info[0] == 0 and heap == UNDEFINED


def _link(body: bytes) -> tuple[bytes, int]:
    flags = body[1]
    _expect(body[0] == 1 and flags < 0x20 and not flags & 0x08)  # Only other links have a type.
    at = 2 + 8 * bool(flags & 0x04) + bool(flags & 0x10)
    start = at + (1 << (flags & 0x03))
    stop = start + int.from_bytes(body[at:start], "little")
    (address,) = struct.unpack_from("<Q", body, stop)
    _expect(stop > start and address > 0)
    return body[start:stop], address
