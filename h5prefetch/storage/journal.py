"""The journal of a `Writer`'s commit: the changes to make in place, stored at the file's end.

It lies in the file, past what HDF5 uses, so it goes wherever the file goes. It counts only while
the superblock's version has the `LOCKED` bit. HDF5 then refuses the file, so nothing can read half
a commit or write on top of one, and readers need look for a journal only once an open has failed.

Its form is MessagePack, then the length and CRC-32 of that, then a magic number.
"""

import contextlib
import os
import struct
import zlib

import msgspec

from h5prefetch.errors import DamagedError
from h5prefetch.model.layout import Stamp
from h5prefetch.model.urls import is_url
from h5prefetch.storage import local

LOCKED = 0x80
_MAGIC = b"h5prefetch journal 1"
_FOOTER = struct.Struct(f"<QI{len(_MAGIC)}s")


class Journal(msgspec.Struct, frozen=True):
    """Applying it twice, or again after a part of it, does no harm."""

    writes: list[tuple[int, bytearray]]
    """Each offset and its bytes."""
    zeros: list[tuple[int, int]]
    """Each offset and a number of bytes."""
    size: int
    """The file's, afterwards."""

    def encode(self) -> bytearray:
        data = bytearray()
        msgspec.msgpack.Encoder().encode_into(self, data)
        data += _FOOTER.pack(len(data), zlib.crc32(data), _MAGIC)
        return data

    @classmethod
    def read(cls, fd: int) -> "Journal | None":
        """The one that ends the file, if it is whole."""
        with open(fd, "rb", closefd=False) as file:
            end = file.seek(max(0, os.fstat(fd).st_size - _FOOTER.size))
            length, checksum, magic = _FOOTER.unpack(file.read().rjust(_FOOTER.size))
            if magic != _MAGIC or length > end:
                return None
            file.seek(end - length)
            data = file.read(length)
        return msgspec.msgpack.decode(data, type=cls) if zlib.crc32(data) == checksum else None


def remedy(name: str) -> str:
    return f"Nothing is lost: h5prefetch.Writer({name!r}, '/').close() finishes the commit"


def refusal(file: Stamp) -> DamagedError | None:
    """For a file that HDF5 cannot open: the error, if an unfinished commit is the reason."""
    name, start = os.fsdecode(file.path), max(0, file.size - len(_MAGIC))
    with contextlib.suppress(OSError):
        if local.read_once(file, [(start, file.size - start)]).get(start) == _MAGIC:
            return DamagedError(
                f"{name} is in the middle of a commit, by a Writer that was cut short or is still "
                f"at work. {remedy('copy.h5' if is_url(file.path) else name)}. "
                "If you cannot write to the file, do that to a copy"
            )
    return None
