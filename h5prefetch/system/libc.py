"""Calls of Linux that Python lacks, or has only if it was built against a recent glibc.

conda-forge builds against an old one, so that its Python runs anywhere.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long

MAP_NORESERVE = 0x4000
_MAP_FIXED = 0x10
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
_SYS_PIDFD_OPEN = 434  # The same on every architecture, and glibc has no name for it before 2.36.
_EVENT = struct.Struct("iIII")
_MOST_EVENT_BYTES = 1 << 20


def memory_file(name: str) -> int:
    """The descriptor of a new file that lives in memory, and only while something holds it."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def fix_size(descriptor: int) -> None:
    """Let nobody shrink or grow a `memory_file`. A mapping of one that shrank gives SIGBUS."""
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)


def map_over(address: int, nbytes: int, flags: int, descriptor: int) -> None:
    """Replace the mapping of these whole pages, under whatever arrays point at them."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    _checked(_libc.mmap(address, nbytes, access, flags | _MAP_FIXED, descriptor, 0))


def advise(address: int, nbytes: int, advice: int) -> None:
    """As `mmap.madvise`, which holds the GIL for as long as freeing pages takes."""
    _checked(_libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice))


def open_process(pid: int) -> int:
    """A descriptor that becomes readable when the process ends."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


class Inotify:
    """Tells what happens in folders. Past the user's limits, the descriptor or a watch is -1."""

    def __init__(self) -> None:
        self.descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def watch(self, folder: bytes, mask: int) -> int:
        """A number, which is the same each time that one folder is given."""
        return int(_libc.inotify_add_watch(self.descriptor, folder, mask))

    def unwatch(self, watch: int) -> None:
        _libc.inotify_rm_watch(self.descriptor, watch)

    def events(self) -> list[tuple[int, int, bytes]]:
        """The watch, mask and file name of each that has happened since the last call."""
        data, at, events = b"", 0, []
        with contextlib.suppress(OSError):
            while len(data) < _MOST_EVENT_BYTES:
                data += os.read(self.descriptor, 1 << 16)
        while at < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            events.append((watch, mask, data[at - length : at].rstrip(b"\0")))
        return events


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
