"""Cuts a forked process off from everything outside it, so that user code can run there unseen.

A process can reach out through the descriptors and the shared memory that it inherits, and through
system calls. The first two are replaced with private copies. A seccomp filter then allows only the
calls that read or compute, which holds for C libraries too.
"""

import builtins
import contextlib
import ctypes
import errno
import fcntl
import io
import mmap
import os
import platform
import resource
import signal
import stat
import struct
import sys
from collections.abc import Container
from typing import Any

_CALLS = {
    # Their numbers on x86-64 and on AArch64.
    "read": (0, 63),
    "readv": (19, 65),
    "pread": (17, 67),
    "preadv": (295, 69),
    "preadv2": (327, 286),
    "write": (1, 64),
    "writev": (20, 66),
    "lseek": (8, 62),
    "close": (3, 57),
    "dup": (32, 23),
    "fcntl": (72, 25),
    "fadvise": (221, 223),
    "stat": (4, None),
    "fstat": (5, 80),
    "lstat": (6, None),
    "fstatat": (262, 79),
    "statx": (332, 291),
    "statfs": (137, 43),
    "fstatfs": (138, 44),
    "getdents": (217, 61),
    "access": (21, None),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "getcwd": (79, 17),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "chdir": (80, 49),
    "brk": (12, 214),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "madvise": (28, 233),
    "sigaction": (13, 134),
    "sigprocmask": (14, 135),
    "sigreturn": (15, 139),
    "sigaltstack": (131, 132),
    "restart": (219, 128),
    "futex": (202, 98),
    "clone": (56, 220),
    "clone3": (435, 435),
    "rseq": (334, 293),
    "set_robust_list": (273, 99),
    "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123),
    "exit": (60, 93),
    "exit_group": (231, 94),
    "getpid": (39, 172),
    "getppid": (110, 173),
    "gettid": (186, 178),
    "getuid": (102, 174),
    "geteuid": (107, 175),
    "getgid": (104, 176),
    "getegid": (108, 177),
    "uname": (63, 160),
    "sysinfo": (99, 179),
    "getrusage": (98, 165),
    "getrandom": (318, 278),
    "clock_gettime": (228, 113),
    "gettimeofday": (96, 169),
    "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115),
    "poll": (7, None),
    "ppoll": (271, 73),
    "accept4": (288, 242),
    "getsockopt": (55, 209),
    "getsockname": (51, 204),
}
_OPENAT, _FLOCK, _IOCTL = (257, 56), (73, 32), (16, 29)
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""The column in those pairs, and seccomp's name for the architecture."""
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x50000
_SET_PDEATHSIG, _SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER = 1, 22, 38, 2
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MOST_COPIED_BYTES = 16 << 20
"""A larger shared mapping that has no descriptor becomes read-only."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.prctl.argtypes = ctypes.c_int, *[ctypes.c_ulong] * 4


def seal(keep: Container[int]) -> None:
    """Leave this process only the descriptors in `keep` to talk through. Raises OSError."""
    if platform.machine() not in _MACHINES:
        raise OSError(errno.ENOSYS, f"no list of system calls for {platform.machine()}")
    _checked(_libc.prctl(_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    nowhere = os.open(os.devnull, os.O_RDWR)
    _unshare_memory(_unshare_descriptors(keep, nowhere))
    _discard_writes(nowhere)
    _restrict_calls(*_MACHINES[platform.machine()])


def _unshare_descriptors(keep: Container[int], nowhere: int) -> dict[tuple[int, int], int]:
    """Files are opened anew, as even reading one would move the parent's place in it.

    Returns their descriptors by device and inode.
    """
    files = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor in keep or descriptor == nowhere:
            continue
        try:
            found, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
        except OSError:
            continue  # The listing's own.
        own = nowhere
        is_file = stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)
        if is_file and descriptor > 2 and not flags & os.O_WRONLY:
            with contextlib.suppress(OSError):
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                files[found.st_dev, found.st_ino] = descriptor
        os.dup2(own, descriptor)
        if own != nowhere:
            os.close(own)
    return files


def _unshare_memory(files: dict[tuple[int, int], int]) -> None:
    with open("/proc/self/maps", "rb") as maps:
        shared = [line.split() for line in maps if b" rw-s " in line or b" rwxs " in line]
    for span, _, offset, device, inode, *name in shared:
        start, stop = (int(each, 16) for each in span.split(b"-"))
        file = os.makedev(*(int(each, 16) for each in device.split(b":"))), int(inode)
        is_memory = b"".join(name).startswith((b"/dev/shm/", b"/dev/zero", b"/SYSV", b"/memfd:"))
        if file in files:
            _map_over(start, stop - start, files[file], int(offset, 16))
        elif is_memory and stop - start <= _MOST_COPIED_BYTES:
            content = ctypes.string_at(start, stop - start)
            _map_over(start, len(content), -1, 0)
            ctypes.memmove(start, content, len(content))
        else:
            _checked(_libc.mprotect(start, stop - start, mmap.PROT_READ))


def _map_over(address: int, size: int, descriptor: int, offset: int) -> None:
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE | mmap.MAP_ANONYMOUS * (descriptor < 0)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    _checked(_libc.mmap(address, size, access, flags, descriptor, offset) != address)


def _discard_writes(nowhere: int) -> None:
    """So that a class which keeps a log gets as far as its reads."""
    real = io.open

    def open_(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        writes = not isinstance(file, int) and mode[:1] in "wax"
        return real(os.dup(nowhere) if writes else file, mode, *arguments, **options)

    builtins.open = io.open = open_
    sys.stdout = sys.stderr = real(nowhere, "w", errors="replace")  # A notebook's need a thread.


def _restrict_calls(column: int, architecture: int) -> None:
    def answer(call: int | None, result: int) -> list[tuple[int, int, int, int]]:
        return [] if call is None else [(_IF_EQUAL, 0, 1, call), (_RETURN, 0, 0, result)]

    refuse = (_RETURN, 0, 0, _FAIL | errno.EPERM)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), refuse, (_LOAD, 0, 0, 0)]
    program += [line for numbers in _CALLS.values() for line in answer(numbers[column], _ALLOW)]
    program += answer(
        _FLOCK[column], _FAIL
    )  # With no error number: it succeeds, and takes no lock.
    program += answer(_IOCTL[column], _FAIL | errno.ENOTTY)
    flags = (_LOAD, 0, 0, 32)
    program += [(_IF_EQUAL, 0, 3, _OPENAT[column]), flags, (_IF_ANY, 1, 0, _WRITING)]
    program += [(_RETURN, 0, 0, _ALLOW), refuse]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _checked(_libc.prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(_libc.prctl(_SET_SECCOMP, _FILTER, ctypes.addressof(header), 0, 0))


def _checked(failed: int) -> None:
    if failed:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
