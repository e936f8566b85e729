import gc
import itertools
import os
import sys
import threading

import numpy as np
import pytest
from daemons import id_file
from standin import on_both, on_standin, until
from standin.loops import GZIP, NO_HOLES, WIDTH, check_epoch, ids, serve

import h5prefetch
from h5prefetch import Dataset, Index, Loader
from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import DEFAULT_STREAM, Gpu
from h5prefetch.gpu.device_array import DeviceArray


def is_pinned(card, array):
    start = array.ctypes.data
    ranges = card.registered(os.getpid())
    return any(first <= start and start + array.nbytes <= first + size for first, size in ranges)


@pytest.mark.parametrize("index", [0, 1])
@on_standin
def test_a_slot_is_not_reused_while_a_copy_to_any_gpu_has_yet_to_end(card, tmp_path, index):
    daemon = serve(tmp_path, "8MiB")
    data, gpu = Dataset(id_file(tmp_path / "a.h5", 1600, WIDTH, **GZIP), "x"), Gpu.at(index)
    result, pinned = DeviceArray.empty(gpu, (1600, WIDTH), "i4"), []

    def train():
        for number, batch in enumerate(loader):
            target = result.pointer + number * batch.nbytes
            gpu.copy_to_device(target, batch.ctypes.data, batch.nbytes, DEFAULT_STREAM)
            pinned.append(is_pinned(card, batch))

    with Loader(data, 16, pin_memory=True) as loader:
        loop = threading.Thread(target=train)
        with card.hold():
            loop.start()
            until(card.waiting)
        loop.join()
        assert card.contexts(daemon.process.pid) == 0
    assert ids(result) == list(range(1600))
    assert pinned[0]
    until(lambda: not card.registered())


@on_standin
def test_no_range_stays_pinned_once_its_pages_are_replaced(card, tmp_path):
    serve(tmp_path, "8MiB")
    data = Dataset(id_file(tmp_path / "a.h5", 200, WIDTH), "x")
    sizes = np.random.default_rng(0).integers(3, 60, 200)
    order = [range(size) for size in sizes]
    with Loader(data, batch_sampler=order, pin_memory=True) as loader:
        for rows, batch in zip(order, loader, strict=True):
            assert ids(batch) == list(rows)
            assert batch.base is None or is_pinned(card, batch)
            assert sum(size for _, size in card.registered()) <= 8 << 20


@pytest.mark.parametrize("holes", [True, False])
@on_standin
def test_an_idle_loader_unlocks_the_pages_that_the_daemon_takes_back(card, tmp_path, holes):
    exec(prelude := "" if holes else NO_HOLES, {})
    serve(tmp_path, "16MiB", prelude=prelude, env={"H5PREFETCH_DISK_CACHE": "0"})
    data = Dataset(id_file(tmp_path / "a.h5", 2000, WIDTH, **GZIP), ("x", Index()))
    gpu, locked = Gpu.at(0), lambda: sum(size for _, size in card.registered())
    target = DeviceArray.empty(gpu, (16, WIDTH), "i4")
    with Loader(data, 16, True, pin_memory=True) as loader:
        check_epoch(loader, 2000)
        assert locked() > 4 << 20
        next(iter(loader))  # Leaving a loop gives the window up.
        until(lambda: locked() < 4 << 20)
        for values, index in loader:
            gpu.copy_to_device(target.pointer, values.ctypes.data, values.nbytes, DEFAULT_STREAM)
            assert ids(target) == ids(index)
    del values
    until(lambda: not locked() and threading.active_count() == 1)


@on_both
def test_kept_batches_outlast_the_daemon_the_loader_and_a_fork(tmp_path):
    daemon = serve(tmp_path, "8MiB")
    data = Dataset(id_file(tmp_path / "a.h5", 800, WIDTH, **GZIP), "x")
    with Loader(data, 16, pin_memory=True) as loader:
        loop = iter(loader)
        kept = list(itertools.islice(loop, 12))
        if (pid := os.fork()) == 0:
            try:
                loader.close()
                next(iter(loader))
            except h5prefetch.Error as error:
                os._exit("spawn" not in str(error))
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        daemon.kill()
        daemon.start()
        kept += loop
    gc.collect()
    assert ids(np.concatenate(kept)) == list(range(800))


@on_standin
def test_a_failed_registration_warns_once_and_the_loop_goes_on(card, tmp_path):
    serve(tmp_path)
    data = Dataset(id_file(tmp_path / "a.h5", 200, WIDTH), ("x", Index()))
    card.set(can_register=0)
    with pytest.warns(RuntimeWarning, match="not pinned") as caught:
        check_epoch(Loader(data, 16, True, pin_memory=True), 200)
    assert len(caught) == 1


def refusals(file, words, use=lambda loader: None):
    data = Dataset(file, "x")
    for call in (
        lambda: use(Loader(data, pin_memory=True)),
        lambda: use(Loader(data, device="cuda", output="dlpack")),
        lambda: h5prefetch.read(file, "x", device="cuda"),
    ):
        with pytest.raises(h5prefetch.Error, match=words):
            call()


@pytest.mark.skipif(driver.installed(), reason="this machine has a driver")
def test_no_driver_is_an_error(daemon, tmp_path):
    refusals(id_file(tmp_path / "a.h5", 4), "NVIDIA driver.*device='cpu'")


@on_standin
def test_no_gpu_and_no_extra_are_errors(card, tmp_path):
    card.set(devices=0)
    serve(tmp_path)
    file = id_file(tmp_path / "a.h5", 4)
    sys.modules["cuda.bindings"] = None
    refusals(file, r"\.\[cuda\]")
    del sys.modules["cuda.bindings"]
    refusals(file, "no GPU is visible", list)
