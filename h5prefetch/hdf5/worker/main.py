"""A worker process: answers one request at a time until its socket closes."""

import contextlib
import ctypes
import gc
import math
import mmap
import os
import resource
import signal
from typing import Any, BinaryIO

import msgspec

from h5prefetch.errors import Failure
from h5prefetch.hdf5.requests import HEADER, Frame, ReadChunks, Relay, Request
from h5prefetch.storage.remote.current import working_with

_PR_SET_PDEATHSIG = 1
_GROWTH_BYTES = 32 << 20
_STUCK_SECONDS = 20
_SLOWEST_ELEMENTS_A_SECOND = 500_000

_libc = ctypes.CDLL(None)


def main(channel: int, buffer: int, parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    shared = mmap.mmap(buffer, 0)
    os.close(buffer)
    with contextlib.suppress(ConnectionError):
        _serve(os.fdopen(channel, "rb"), os.fdopen(channel, "wb", 1 << 16, closefd=False), shared)
    os._exit(0)  # An orderly exit would try to flush to a daemon that may have gone.


def _serve(requests: BinaryIO, answers: BinaryIO, buffer: mmap.mmap) -> None:
    # Imported only now, so that the process is tied to the daemon during its slowest step.
    gc.disable()
    from h5prefetch.hdf5.worker.service import Service

    gc.freeze()
    gc.enable()

    def send(frame: Any, kind: Frame = Frame.DATA) -> None:
        answers.write(HEADER.pack(kind, len(frame)))
        answers.write(frame)

    def ask(question: bytes) -> bytes:
        send(question, Frame.QUESTION)
        answers.flush()
        kind, length = HEADER.unpack(requests.read(HEADER.size))
        reply = requests.read(length)
        if kind == Frame.END:
            raise msgspec.msgpack.decode(reply, type=Failure).error()
        return reply

    service, decoder = Service(buffer=buffer), msgspec.msgpack.Decoder(tuple[int, Request])
    limit = _private_bytes() + _GROWTH_BYTES
    send(b"", Frame.END)
    answers.flush()
    while header := requests.read(HEADER.size):
        most, request = decoder.decode(requests.read(HEADER.unpack(header)[1]))
        _limit_memory(most)
        _die_if_stuck(request)
        with working_with(Relay(ask)):
            failure = service.answer(request, send)
        bloated = _private_bytes() > limit
        if bloated:
            service.close_files()
            _trim_heap()
            bloated = _private_bytes() > limit
        ending = b"" if failure is None else msgspec.msgpack.encode(failure)
        send(ending, Frame.LAST if bloated else Frame.END)
        answers.flush()
        if bloated:
            return


def _limit_memory(nbytes: int) -> None:
    """HDF5 allocates whatever a file declares."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = nbytes if hard == resource.RLIM_INFINITY else min(nbytes, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _die_if_stuck(request: Request) -> None:
    """Some damaged files send HDF5 round a loop for ever.

    One timer kills the process, and another puts that off whenever Python code gets to run. Both
    count processor time, so neither ticks while the worker is idle or waits for storage.
    """
    elements = math.prod(request.block) if isinstance(request, ReadChunks) else 0
    seconds = min(_STUCK_SECONDS + elements / _SLOWEST_ELEMENTS_A_SECOND, 3600)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGVTALRM, lambda *_: signal.setitimer(signal.ITIMER_PROF, seconds))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)


def _private_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(256).split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def _trim_heap() -> None:
    gc.collect()
    if hasattr(_libc, "malloc_trim"):  # Only glibc has it.
        _libc.malloc_trim(0)
