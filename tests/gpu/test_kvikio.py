import logging.handlers
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from daemons import id_file
from standin import Card, on_both, on_standin, until
from standin.loops import WIDTH, check_epoch, ids, on_device, serve

import h5prefetch
from h5prefetch.errors import ChangedError, ConfigError, DamagedError
from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.segment import DeviceSegment
from h5prefetch.model.layout import Stamp
from h5prefetch.storage import kvikio_library
from h5prefetch.storage.backend import choose
from h5prefetch.storage.kvikio_reader import KvikioReader, given_up
from h5prefetch.storage.stamps import stamp_of
from h5prefetch.system import machine

pytestmark = pytest.mark.skipif(
    not any(Path(folder, "kvikio").is_dir() for folder in sys.path), reason="needs kvikio"
)
DATA = np.random.default_rng(0).bytes(6 << 20)


def stamped(folder: Path) -> Stamp:
    path = os.fsencode(folder) + b"/not-utf8-\xff"
    with open(path, "wb") as file:
        file.write(DATA)
    return stamp_of(path, os.stat(path))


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
    assert not given_up


@on_standin
def test_a_bad_or_changed_file_is_an_error_and_leaks_nothing(tmp_path: Path) -> None:
    file, reader = stamped(tmp_path), KvikioReader(4, 2)
    before = set(os.listdir("/proc/self/fd"))
    buffers = [bytearray(8), bytearray(1 << 20)]
    with pytest.raises(DamagedError, match="ends before"):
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
    auto = choose("auto", 4, 2)
    assert (auto.device, "kvikio" in sys.modules) == (None, False)
    assert "only with GPUDirect Storage" in auto.reason
    kvikio_library.GDS_DRIVER = "/"
    auto, forced = choose("auto", 4, 2), choose("kvikio", 4, 2)
    assert (auto.host.name, auto.device.name, forced.host.name) == ("posix", "kvikio", "kvikio")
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


@on_standin
def test_bounce_buffers_are_bounded_however_many_threads_read(card: Card, tmp_path: Path) -> None:
    file, reader = stamped(tmp_path), choose("kvikio", 4, 32).device
    views = [DeviceArray.empty(Gpu.find("cuda"), (3 << 20,), "u1") for _ in range(32)]
    with ThreadPoolExecutor(1) as pool, card.hold():
        reading = pool.submit(reader.read, file, range(32), views)
        until(lambda: card.waiting() == 32)
    reading.result()
    assert card.pinned() >> 20 == 64
    assert views[31].to_host().tobytes() == DATA[31 : 31 + (3 << 20)]


@on_standin
def test_read_takes_few_of_kvikios_threads_on_a_large_machine(tmp_path: Path) -> None:
    import kvikio.defaults

    machine.cores = lambda: 128
    h5prefetch.read(id_file(tmp_path / "a.h5", 8, WIDTH), "x", device="cuda", output="dlpack")
    assert (
        kvikio.defaults.get("num_threads") * kvikio.defaults.get("bounce_buffer_size") == 64 << 20
    )


@on_standin
def test_small_rows_of_many_files_are_in_flight_together(card: Card, tmp_path: Path) -> None:
    daemon = serve(tmp_path, device="2MiB", backend="kvikio")
    files = [id_file(tmp_path / f"{n}.h5", 4, WIDTH // 2, first=4 * n) for n in range(40)]
    data = h5prefetch.Dataset(files, ("x", h5prefetch.Index()))
    with on_device(data, 32, shuffle=True, lookahead=0) as loader, ThreadPoolExecutor(1) as pool:
        check_epoch(loader, 160)
        with card.hold(daemon.process.pid):
            epoch = pool.submit(check_epoch, loader, 160)
            until(lambda: card.waiting(daemon.process.pid) >= 16)
        epoch.result()


GDS = """
import time, kvikio.cufile_driver, kvikio.defaults
from h5prefetch.storage import kvikio_library
kvikio_library.GDS_DRIVER, kvikio.defaults.is_compat_mode_preferred = "/", lambda: False
def driver_open():
    time.sleep(999 * {hangs})
kvikio.cufile_driver.driver_open, kvikio.cufile_driver.get = driver_open, lambda name: 8 << 10
start = kvikio_library.start_cufile
def start_cufile():
    kvikio_library.START_SECONDS = 1 if {hangs} else 120
    return start()
kvikio_library.start_cufile = start_cufile
"""


@pytest.mark.parametrize("hangs", [False, True])
@on_standin
def test_by_default_only_large_rows_go_through_cufile(card: Card, tmp_path: Path, hangs) -> None:
    daemon = serve(tmp_path, device="16MiB", prelude=GDS.format(hangs=hangs))
    for width in (WIDTH, 16 * WIDTH):
        data = h5prefetch.Dataset(id_file(tmp_path / f"{width}.h5", 8, width), ("x", "y"))
        with on_device(data, 2) as loader:
            check_epoch(loader, 8)
        assert bool(card.pinned(daemon.process.pid)) == (width > WIDTH and not hangs)
    pool = 0 if hangs else 8 << 20
    until(lambda: (gpu := daemon.status()["devices"][0])["bytes_used"] - gpu["cache_bytes"] == pool)
    assert ("cuFile failed: it did not start" in daemon.log) == hangs


UNSUPPORTED = """
import os, kvikio
refusals = []
def refusing(method):
    def call(self, first, *rest):
        on_gpu = hasattr(first, "__cuda_array_interface__")
        if on_gpu or (isinstance(first, str) and os.readlink(first).endswith(".h5")):
            refusals.append(method)
            raise RuntimeError("cuFile error: GPUDirect Storage not supported on current file")
        return method(self, first, *rest)
    return call
for name in {}:
    setattr(kvikio.CuFile, name, refusing(getattr(kvikio.CuFile, name)))
"""


@pytest.mark.parametrize("methods", [["__init__"], ["pread", "pwrite"]], ids=str)
@on_standin
def test_where_cufile_is_not_supported_preadv_takes_over_once(tmp_path: Path, methods) -> None:
    daemon = serve(tmp_path, backend="kvikio", prelude=UNSUPPORTED.format(methods))
    file = id_file(tmp_path / "a.h5", 300, WIDTH)
    data = h5prefetch.Dataset(file, ("x", h5prefetch.Index()))
    check_epoch(on_device(data, shuffle=True), 300)
    with h5prefetch.Loader(data, 8, shuffle=True) as loader:
        check_epoch(loader, 300)
    for said in (daemon.log, daemon.status()["backend_reason"]):
        assert said.count("not supported on current file") == said.count("read with preadv") == 1

    exec(UNSUPPORTED.format(methods), patched := {})
    logging.getLogger("h5prefetch").addHandler(log := logging.handlers.BufferingHandler(99))
    with h5prefetch.Writer(tmp_path / "out.h5", "x", length=900) as writer:
        for _ in range(3):
            writer.append(h5prefetch.read(file, "x", device="cuda", output="dlpack"))
    assert ids(h5prefetch.read(tmp_path / "out.h5", "x")) == list(range(300)) * 3
    assert len(patched["refusals"]) == len(log.buffer) == 2, "one for reads, and one for writes"


@on_standin
def test_a_damaged_file_is_still_an_error_and_not_held_against_kvikio(tmp_path: Path) -> None:
    file, backend = stamped(tmp_path), choose("kvikio", 4, 2)
    for buffer in (bytearray(8), DeviceArray.empty(Gpu.find("cuda"), (8,), "u1")):
        with pytest.raises(DamagedError, match="ends before"):
            backend.device.read(file, [len(DATA) - 4], [buffer])
    assert backend.reason == "kvikio, as configured"
