"""A batch is right on whichever stream, thread or GPU uses it, with no care taken."""

import contextlib
import gc
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from daemons import id_file
from standin import on_standin, until
from standin.loops import GZIP, WIDTH, ids, on_device, serve

from h5prefetch import Dataset, Index, Loader, concat
from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import DEFAULT_STREAM, Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.streams import Stream

ROWS = 400


def numbered(folder, fields="x"):
    return Dataset(id_file(folder / "a.h5", ROWS, WIDTH, **GZIP), fields)


def pinned(data, batch_size=8, **options):
    return Loader(data, batch_size, pin_memory=True, **options)


class SideStream:
    """Queues a copy of each array and waits for none, so they run as late as the driver may."""

    def __init__(self, gpu, shape, dtype):
        self.stream, self.result = Stream(gpu), DeviceArray.empty(gpu, shape, dtype)
        self._at = self.result.pointer

    def read(self, array):
        gpu, handle = self.stream.gpu, self.stream.handle
        if isinstance(array, DeviceArray):
            gpu.copy_on_device(self._at, array.pointer, array.nbytes, handle)
        else:
            gpu.copy_to_device(self._at, array.ctypes.data, array.nbytes, handle)
        self._at += array.nbytes

    def ids(self):
        self.stream.synchronize()
        return ids(self.result)


@pytest.mark.parametrize(("version", "peers"), [(13000, 1), (12040, 0)])
@on_standin
def test_no_slot_is_reused_under_any_stream_of_any_thread_or_gpu(card, tmp_path, version, peers):
    card.set(version=version, peers=peers)
    serve(tmp_path, "4MiB")
    data = numbered(tmp_path)
    for make in (on_device, pinned):
        for gpu in Gpu.all():
            side = SideStream(gpu, (ROWS, WIDTH), "i4")
            with make(data) as loader, ThreadPoolExecutor(1) as other:
                for batch in loader:
                    other.submit(side.read, batch).result()
                del batch
            assert side.ids() == list(range(ROWS))


@on_standin
def test_copies_are_finished_when_handed_out_and_outlast_their_readers(card, tmp_path):
    serve(tmp_path)
    fields, gpu = ("x", "y", Index()), Gpu.at(0)
    halves = [id_file(tmp_path / f"{n}.h5", ROWS // 2, WIDTH, first=n) for n in (0, ROWS // 2)]
    data = Dataset(halves, fields)
    for source in (
        data,
        concat([Dataset(file, fields) for file in halves]),
    ):  # The second is joined on the host.
        sides = [SideStream(gpu, (ROWS, WIDTH), "i4")]
        sides += [SideStream(gpu, (ROWS,), "i8") for _ in range(2)]
        with on_device(source) as loader:
            loop = iter(loader)
            held = [next(loop) for _ in range(5)]
            for batch in itertools.chain(held, loop):
                for side, array in zip(sides, batch, strict=True):
                    side.read(array)
        del batch, array, held, loop
        assert [side.ids() for side in sides] == [list(range(ROWS))] * 3
    del sides, side
    until(lambda: gc.collect() >= 0 and card.mapped(os.getpid()) == 0)


@on_standin
def test_a_loop_runs_ahead_of_a_busy_stream_even_with_labels(card, tmp_path):
    serve(tmp_path)
    gpu, scratch = Gpu.at(0), DeviceArray.empty(Gpu.at(0), (8,), "u1")
    with on_device(numbered(tmp_path, ("x", "y", Index())), timeout=60) as loader:
        with card.hold(os.getpid(), DEFAULT_STREAM):
            gpu.memset(scratch.pointer, 0, 8, DEFAULT_STREAM)
            loop = iter(loader)
            batches = [next(loop)[1] for _ in range(3)]
        assert [ids(labels)[0] for labels in batches] == [0, 8, 16]


@on_standin
def test_dropped_copies_are_reused_and_a_hoard_of_them_is_given_back(card, tmp_path):
    serve(tmp_path)
    data = Dataset(id_file(tmp_path / "a.h5", 256, WIDTH), "x")
    with on_device(data, batch_sampler=[range(256)] * 60, batch_size=1) as loader:
        loop = iter(loader)
        hoard = [next(loop) for _ in range(30)]
        assert len({batch.pointer for batch in loop}) <= 4
        del hoard
        until(lambda: card.allocated(os.getpid()) <= 68 << 20)


@pytest.mark.parametrize("make", ["on_device", "pinned"])
@on_standin
def test_a_hung_gpu_is_a_timeout_and_does_not_hold_up_close(card, tmp_path, make):
    serve(tmp_path, "4MiB")
    file = id_file(tmp_path / "a.h5", ROWS, WIDTH, **GZIP)
    for fields in ("x", ("x", "y")):
        side = SideStream(Gpu.at(0), (ROWS, WIDTH), "i4")

        def train(loader, side=side, fields=fields):
            for batch in loader:
                side.read(batch if fields == "x" else batch[0])

        with globals()[make](data := Dataset(file, fields)) as loader:
            next(iter(loader))  # So that only the GPU is left to wait for.
        with card.hold(os.getpid()):
            with globals()[make](data, timeout=1) as loader, pytest.raises(TimeoutError):
                train(loader)
            gc.collect()
        side.stream.synchronize()
        until(lambda: not card.registered(os.getpid()))


@on_standin
def test_a_batch_whose_copy_timed_out_is_tried_again(card, tmp_path):
    serve(tmp_path)
    fields = "x", "y"
    halves = [id_file(tmp_path / f"{n}.h5", 20, WIDTH, first=n) for n in (0, 20)]
    for data in Dataset(halves, fields), concat([Dataset(file, fields) for file in halves]):
        with on_device(data, timeout=0.5) as loader:
            loop, seen = iter(loader), []
            with card.hold(os.getpid()):
                message = ""
                while "did not copy" not in message:
                    with pytest.raises(TimeoutError) as caught:
                        next(loop)
                    message = str(caught.value)
            while loader.epoch == 0:
                with contextlib.suppress(TimeoutError):  # A loaded machine may be that slow.
                    for _, labels in loop:
                        seen += ids(labels)
        assert seen == list(range(40))


@on_standin
def test_a_slot_waits_out_a_graph_capture(card, tmp_path):
    serve(tmp_path)
    side = SideStream(Gpu.at(0), (ROWS, WIDTH), "i4")
    with on_device(numbered(tmp_path)) as loader:
        for number, batch in enumerate(loader):
            card.set(capturing=os.getpid() * (number in (5, 6)))
            side.read(batch)
    assert card.broken_captures()
    assert side.ids() == list(range(ROWS))


@on_standin
def test_transforms_run_on_the_loops_gpu(tmp_path):
    serve(tmp_path)

    def where(batch):
        return int(driver.call("cuCtxGetDevice")), threading.current_thread().name[:10]

    data = numbered(tmp_path)
    for make in (on_device, pinned):
        with Gpu.at(1).current():
            found = set(make(data, 100, transform=where, num_workers=2))
        assert found == {(1, "h5prefetch")}
    assert not Gpu.at(0).active
