"""What readers need to know of a file's writers, so as never to read zeros or half a commit.

**Locks.** HDF5's writers hold an exclusive `flock`. Our `Writer` holds a shared one, since its file
is fit to read, but for a dataset whose rows are still to come. That has a *mark*: a lock on the
first byte of its header. One more mark, past any address, says which process is writing.

**The journal** of a `Writer`'s commit is the changes to make in place. It lies at the file's end,
past what HDF5 uses, so it goes wherever the file goes. It counts only while the superblock's
version has the `LOCKED` bit. HDF5 then refuses the file, so nothing can read half a commit or write
on top of one, and readers need look for a journal only once an open has failed. Its form is
MessagePack, then the length and CRC-32 of that, then a magic number.
"""

import contextlib
import fcntl
import os
import struct
import zlib

import msgspec

from h5prefetch.errors import ChangedError, DamagedError
from h5prefetch.model.layout import Stamp
from h5prefetch.model.urls import is_url
from h5prefetch.storage import local

LOCKED = 0x80
_MAGIC = b"h5prefetch journal 1"
_FOOTER = struct.Struct(f"<QI{len(_MAGIC)}s")

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_RANGE_LOCK = struct.Struct("hhqqi4x")
_PROCESSES, _END = 1 << 62, (1 << 63) - 1


def locks_count() -> bool:
    """HDF5's own switch, for file systems whose locks hang or outlive their holders."""
    return os.environ.get("HDF5_USE_FILE_LOCKING") not in ("FALSE", "0")


def read_marks(path: bytes) -> set[int]:
    """Raises ChangedError if HDF5 holds the file for writing. SWMR writers hold no lock."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return set()  # Whoever opens it next says why.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return _marks(descriptor)
    except BlockingIOError:
        raise being_written(
            path, "if only a stale lock is left of it, set HDF5_USE_FILE_LOCKING=FALSE"
        ) from None
    except OSError:
        return set()  # Some cluster file systems have no locks.
    finally:
        os.close(descriptor)


def set_mark(descriptor: int, at: int, marked: bool) -> None:
    lock = _RANGE_LOCK.pack(fcntl.F_RDLCK if marked else fcntl.F_UNLCK, os.SEEK_SET, at, 1, 0)
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, _F_OFD_SETLK, lock)


def process_mark(pid: int) -> int:
    """Containers that share a file may well have the same process ids, but not namespaces."""
    try:
        return _PROCESSES + (os.stat("/proc/self/ns/pid").st_ino % (1 << 32) << 22) + pid
    except OSError:
        return _PROCESSES + pid


def _marks(descriptor: int) -> set[int]:
    """The system names any one lock in a range. On NFS it may be a `flock`, of the whole file."""
    found, ranges = set(), [(0, _END)]
    while ranges:
        start, stop = ranges.pop()
        asked = _RANGE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, stop - start, 0)
        kind, _, at, length, _ = _RANGE_LOCK.unpack(fcntl.fcntl(descriptor, _F_OFD_GETLK, asked))
        if kind != fcntl.F_UNLCK and length == 1 and start <= at < stop:
            found.add(at)
            ranges += [(a, b) for a, b in ((start, at), (at + 1, stop)) if a < b]
    return found


def being_written(path: bytes, otherwise: str) -> ChangedError:
    return ChangedError(
        f"{os.fsdecode(path)} is open for writing, so what has not been flushed would read as "
        f"zeros. Close the file where it is being written, or write it in SWMR mode; {otherwise}"
    )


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


def journal_remedy(name: str) -> str:
    return f"Nothing is lost: h5prefetch.Writer({name!r}, '/').close() finishes the commit"


def unfinished_commit(file: Stamp) -> DamagedError | None:
    """For a file that HDF5 cannot open: the error, if an unfinished commit is the reason."""
    name, start = os.fsdecode(file.path), max(0, file.size - len(_MAGIC))
    with contextlib.suppress(OSError):
        if local.read_once(file, [(start, file.size - start)]).get(start) == _MAGIC:
            return DamagedError(
                f"{name} is in the middle of a commit, by a Writer that was cut short or is still "
                f"at work. {journal_remedy('copy.h5' if is_url(file.path) else name)}. "
                "If you cannot write to the file, do that to a copy"
            )
    return None
