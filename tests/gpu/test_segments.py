"""One contract for host and device segments, and what only device ones promise."""

import ctypes
import functools
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from standin import Card, on_both, on_standin, spawn, until

from h5prefetch.errors import DeviceError, OutOfRangeError
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.segment import DeviceSegment
from h5prefetch.gpu.streams import Stream
from h5prefetch.system.memory import HostSegment

SIZE = 3 << 20
either = pytest.mark.parametrize("kind", ["host", "device"])


def maker(kind: str, name: str) -> Any:
    if kind == "host":
        return getattr(HostSegment, name)
    return functools.partial(getattr(DeviceSegment, name), Gpu.find("cuda"))


def fill(view: Any, byte: int) -> None:
    if isinstance(view, np.ndarray):
        view[:] = byte
    else:
        view.gpu.memset(view.pointer, byte, view.nbytes, 0)
        view.gpu.synchronize(0)


def values(view: Any) -> list[int]:
    return (view if isinstance(view, np.ndarray) else view.to_host()).tolist()


@either
@on_both
def test_a_segment_starts_as_zeros_is_shared_and_leaks_no_descriptor(kind: str) -> None:
    maker(kind, "create")(SIZE).close()  # The driver opens descriptors of its own, once.
    before = set(os.listdir("/proc/self/fd"))
    segment = maker(kind, "create")(SIZE)
    assert segment.size >= SIZE
    assert segment.pointer % 4096 == 0
    assert values(segment.view(0, 16)) == [0] * 16
    fd = segment.export()
    assert not os.get_inheritable(fd)
    other = maker(kind, "attach")(fd, segment.size)
    os.close(fd)
    view = other.view(SIZE - 3, 3)
    fill(segment.view(SIZE - 2, 2), 9)
    for closing in (segment, other, segment, other):
        closing.close()
    assert values(view) == [0, 9, 9], "a view outlives its segment"
    del view
    assert set(os.listdir("/proc/self/fd")) == before


@either
@on_both
def test_a_segment_outlives_a_creator_that_is_killed(kind: str) -> None:
    ours, theirs = socket.socketpair()
    creator = spawn(serve_a_segment, kind, theirs.fileno(), pass_fds=[theirs.fileno()])
    theirs.close()
    size, (fd,), *_ = socket.recv_fds(ours, 32, 1)
    segment = maker(kind, "attach")(fd, int(size))
    os.close(fd)
    creator.kill()
    assert creator.wait() == -signal.SIGKILL
    assert values(segment.view(4, 3)) == [0, 42, 42]


def serve_a_segment(kind: str, fd: int) -> None:
    segment, peer = maker(kind, "create")(SIZE), socket.socket(fileno=fd)
    fill(segment.view(5, 2), 42)
    socket.send_fds(peer, [b"%d" % segment.size], [segment.export()])
    peer.recv(1)


@on_standin
def test_a_failed_attach_keeps_nothing(card: Card) -> None:
    first, second = Gpu.all()
    segment = DeviceSegment.create(first, SIZE)
    assert card.allocated() == segment.size == 4 << 20
    fd = segment.export()
    before = set(os.listdir("/proc/self/fd"))
    with pytest.raises(DeviceError, match="cuMemMap"):
        DeviceSegment.attach(first, fd, 2 * SIZE)
    assert set(os.listdir("/proc/self/fd")) == before
    card.set(peers=0)
    with pytest.raises(DeviceError, match="cuMemSetAccess"):
        DeviceSegment.attach(second, fd, SIZE)
    with pytest.raises(OutOfRangeError):
        segment.view(segment.size - 1, 2)
    del segment
    until(lambda: (card.allocated(), card.mapped()) == (0, 0))


@on_standin
def test_memory_stays_mapped_while_queued_work_uses_it(card: Card) -> None:
    gpu = Gpu.find("cuda")
    segment, stream = DeviceSegment.create(gpu, SIZE), Stream(gpu)
    with ThreadPoolExecutor(1) as pool, card.hold():
        gpu.memset(segment.pointer, 1, SIZE, stream.handle)
        pool.submit(segment.close)
        until(card.waiting)
        assert card.mapped() == segment.size
    until(lambda: card.mapped() == 0)


@on_standin
def test_the_cpu_cannot_touch_device_memory() -> None:
    assert spawn(touch_device_memory).wait() == -signal.SIGSEGV


def touch_device_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    segment = DeviceSegment.create(Gpu.find("cuda"), 1)
    ctypes.string_at(segment.pointer, 2)
