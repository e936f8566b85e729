import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from standin import Card, on_both, on_standin, until

from h5prefetch.errors import ChangedError, ConfigError, DamagedError
from h5prefetch.hdf5.backend import choose
from h5prefetch.hdf5.kvikio_reader import KvikioReader
from h5prefetch.layout import Stamp
from h5prefetch.memory import driver
from h5prefetch.memory.cuda import Gpu
from h5prefetch.memory.device import DeviceSegment

pytestmark = pytest.mark.skipif(
    not any(Path(folder, "kvikio").is_dir() for folder in sys.path), reason="needs kvikio"
)
DATA = np.random.default_rng(0).bytes(6 << 20)


def stamped(folder: Path) -> Stamp:
    path = os.fsencode(folder) + b"/not-utf8-\xff"
    with open(path, "wb") as file:
        file.write(DATA)
    return Stamp.of(path, os.stat(path))


@on_both
def test_reads_reach_host_and_device_memory_at_any_alignment(tmp_path: Path) -> None:
    file, reader = stamped(tmp_path), KvikioReader(4, 2)
    host = np.zeros((600, 7), np.uint8)
    reader.read(file, [*range(0, 6000, 10), 0], [*host, host[0, :0]])
    assert host.tobytes() == b"".join(DATA[at : at + 7] for at in range(0, 6000, 10))
    segment = DeviceSegment.create(Gpu.find("cuda"), len(DATA))
    views = [segment.view(1, 100), segment.view(333, 70_001), segment.view(100_003, 5 << 20)]
    offsets = [5, 4097, 77]
    reader.read(file, offsets, views)
    for offset, view in zip(offsets, views, strict=True):
        assert view.to_host().tobytes() == DATA[offset : offset + view.nbytes]


@on_standin
def test_a_bad_or_changed_file_is_an_error_and_leaks_nothing(tmp_path: Path) -> None:
    file, reader = stamped(tmp_path), KvikioReader(4, 2)
    before = set(os.listdir("/proc/self/fd"))
    buffers = [bytearray(8), bytearray(1 << 20)]
    with pytest.raises(DamagedError, match="truncated"):
        reader.read(file, [len(DATA) - 4, 0], buffers)
    assert buffers[1] == DATA[: 1 << 20], "the read behind the failed one was waited for"
    os.truncate(file.path, 100)
    for offset in (0, 200):
        with pytest.raises(ChangedError):
            reader.read(file, [offset], buffers[:1])
    reader.close()
    os.unlink(file.path)
    with pytest.raises(ChangedError):
        reader.read(file, [0], buffers[:1])
    assert set(os.listdir("/proc/self/fd")) == before


@pytest.mark.parametrize("while_a_thread_starts", [False, True])
@on_standin
def test_an_interrupt_is_raised_only_when_the_reads_have_ended(
    card: Card, tmp_path: Path, while_a_thread_starts: bool
) -> None:
    file, reader = stamped(tmp_path), KvikioReader(4, 2)
    view = DeviceSegment.create(Gpu.find("cuda"), 1).view(0, 1 << 20)
    holding, struck, left = threading.Event(), threading.Event(), threading.Event()
    left_early = []

    def strike(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        struck.set()
        raise KeyboardInterrupt

    def interrupt() -> None:
        with card.hold():
            holding.set()
            until(card.waiting)
            # Python misses a signal that comes just as a thread goes to sleep.
            while not struck.wait(0.05):
                if not while_a_thread_starts:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            left_early.append(left.wait(0.1))

    signal.signal(signal.SIGINT, strike)
    (thread := threading.Thread(target=interrupt)).start()
    holding.wait()
    if while_a_thread_starts:
        start = threading.Thread.start

        def interrupted_start(self: threading.Thread) -> None:
            threading.Thread.start = start
            start(self)
            until(card.waiting)
            strike()

        threading.Thread.start = interrupted_start
    with pytest.raises(KeyboardInterrupt):
        reader.read(file, [0], [view])
    left.set()
    thread.join()
    assert left_early == [False]
    assert view.to_host().tobytes() == DATA[: 1 << 20]


@on_standin
def test_choosing_proves_kvikio_without_starting_cuda(card: Card) -> None:
    assert (choose("posix", 4, 2).device, "kvikio" in sys.modules) == (None, False)
    auto, forced = choose("auto", 4, 2), choose("kvikio", 4, 2)
    assert (auto.device.name, forced.host.name, forced.device.name) == ("kvikio",) * 3
    assert auto.reason.startswith(auto.host.name)
    assert "times as long" in auto.reason
    assert card.contexts() == 0
    if (pid := os.fork()) == 0:
        backend = choose("auto", 4, 2)
        os._exit(backend.device is not None or "fork" not in backend.reason)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.skipif(driver.installed(), reason="this machine has a driver")
def test_without_a_driver_auto_is_posix_and_kvikio_is_a_bad_setting() -> None:
    backend = choose("auto", 4, 2)
    assert (backend.host.name, backend.device) == ("posix", None)
    assert "NVIDIA driver" in backend.reason
    with pytest.raises(ConfigError, match=r'install the driver.*"auto"'):
        choose("kvikio", 4, 2)
    assert "kvikio" not in sys.modules
