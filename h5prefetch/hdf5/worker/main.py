"""A worker process: answers one request at a time until its socket closes."""

import ctypes
import gc
import os
import signal
from typing import Any, BinaryIO

import msgspec

from h5prefetch.hdf5.requests import HEADER, Frame, Request

_PR_SET_PDEATHSIG = 1
_GROWTH_BYTES = 32 << 20
_STUCK_SECONDS = 120
"""Processor time without a frame. Some damaged files send HDF5 round a loop for ever."""

_libc = ctypes.CDLL(None)


def main(channel: int, parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    try:
        _serve(open(channel, "rb"), open(channel, "wb", 1 << 16, closefd=False))  # noqa: SIM115
    except ConnectionError:
        os._exit(0)  # The daemon has gone, and an orderly exit would try to flush to it.


def _serve(requests: BinaryIO, answers: BinaryIO) -> None:
    # Imported only now, so that the process is tied to the daemon during its slowest step.
    gc.disable()
    from h5prefetch.hdf5.worker.service import Service

    gc.freeze()
    gc.enable()

    def send(frame: Any, kind: Frame = Frame.DATA) -> None:
        signal.setitimer(signal.ITIMER_PROF, _STUCK_SECONDS)
        answers.write(HEADER.pack(kind, len(frame)))
        answers.write(frame)

    service, decoder = Service(), msgspec.msgpack.Decoder(Request)
    limit = _private_bytes() + _GROWTH_BYTES
    send(b"", Frame.END)
    answers.flush()
    while header := requests.read(HEADER.size):
        failure = service.answer(decoder.decode(requests.read(HEADER.unpack(header)[1])), send)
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


def _private_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(256).split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def _trim_heap() -> None:
    gc.collect()
    if hasattr(_libc, "malloc_trim"):  # Only glibc has it.
        _libc.malloc_trim(0)
