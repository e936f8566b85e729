"""Loops that need kernels, and so a real GPU."""

import os
import sys

import h5py
import numpy as np
import pytest
from daemons import id_file, write
from standin import on_gpu
from standin.loops import GZIP, WIDTH, serve

import h5prefetch
from h5prefetch import Dataset, Field, Index, Loader
from h5prefetch.gpu.arrays import device_view, on_device
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.rows import KernelMover, best_mover
from h5prefetch.gpu.streams import Fence, Stream

each_framework = pytest.mark.parametrize("output", ["torch", "cupy", "jax"])


def use_only(output):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if output != "cupy":
        sys.modules["cupy"] = None
    return pytest.importorskip(output)


def to_host(array):
    assert on_device(array)
    return device_view(array).to_host()


@on_gpu
def test_cupy_moves_rows_of_any_size():
    gpu, rng = Gpu.at(0), np.random.default_rng(0)
    mover, stream = best_mover(gpu), Stream(gpu)
    assert isinstance(mover, KernelMover)
    for size in (1, 2, 3, 4, 24, 48, 100_001):
        values, wanted = rng.integers(0, 256, (2, 500, size), np.uint8)
        source, target = DeviceArray.from_host(gpu, values), DeviceArray.from_host(gpu, wanted)
        to, rows = rng.permutation(500)[:300], rng.integers(0, 500, 300)
        mover.move(target.pointer, to, source.pointer, rows, size, stream)
        stream.synchronize()
        wanted[to] = values[rows]
        np.testing.assert_array_equal(target.to_host(), wanted)


@on_gpu
def test_small_rows_that_fit_are_gathered_on_the_card(tmp_path):
    serve(tmp_path, "2MiB", "256MiB")
    data = Dataset(id_file(tmp_path / "a.h5", 1 << 20, 3, compression="gzip"), ("x", "y"))
    for _ in range(2):
        with Loader(data, 8192, True, device="cuda") as loader:
            assert all((x == y[:, None]).all() for x, y in loader)
            decoded = loader.stats()["chunks_decoded"]
    assert decoded == 0


@each_framework
@on_gpu
def test_kept_arrays_of_each_framework_equal_h5pys(output, tmp_path):
    serve(tmp_path)
    use_only(output)
    values = np.random.default_rng(0).random((200, WIDTH + 1), "f4")
    file = write(tmp_path / "a.h5", raw=values, gzip=(values, GZIP))
    data = Dataset(file, ("raw", "gzip", Field("raw", ragged=True), Index()))
    with Loader(data, 16, True, device="cuda", output=output) as loader:
        kept = [batch for _ in range(3) for batch in loader]
    for raw, gzip, ragged, index in kept:
        for found in (to_host(raw), to_host(gzip), np.stack([to_host(row) for row in ragged])):
            np.testing.assert_array_equal(found, values[to_host(index)], strict=True)
    for name in ("raw", "gzip"):
        whole = h5prefetch.read(file, name, device="cuda", output=output)
        np.testing.assert_array_equal(to_host(whole), values, strict=True)


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}], ids=str)
@on_gpu
def test_a_side_stream_that_lags_gets_the_right_rows_only_by_the_fence(options, tmp_path):
    serve(tmp_path, "4MiB", "4MiB")  # Far less than the data, so that slots are reused.
    torch = use_only("torch")
    data = Dataset(id_file(tmp_path / "a.h5", 1600, WIDTH), ("x", "y", Index()))
    side, found = torch.cuda.Stream(), torch.empty((1600, WIDTH), dtype=torch.int32, device="cuda")
    labels = torch.empty((2, 1600), dtype=torch.int64, device="cuda")

    def is_right():
        with Loader(data, 16, output="torch", **options) as loader:
            for number, (x, *small) in enumerate(loader):
                assert x.is_cuda or (x.is_pinned() and small[0].is_pinned())
                rows = slice(16 * number, 16 * number + 16)
                with torch.cuda.stream(side):
                    torch.cuda._sleep(20_000_000)
                    for target, source in zip((found, *labels), (x, *small), strict=True):
                        target[rows].copy_(source, non_blocking=True)
            side.synchronize()
        wanted = torch.arange(1600, device="cuda")
        return bool((found == wanted[:, None]).all() and (labels == wanted).all())

    assert is_right()
    Fence.passed = lambda fence: True
    assert not is_right(), "this test cannot tell a missing fence"


@on_gpu
def test_transforms_get_the_loops_stream_and_a_step_can_be_a_graph(tmp_path):
    serve(tmp_path)
    torch = use_only("torch")
    data, side = Dataset(id_file(tmp_path / "a.h5", 320, WIDTH), "x"), torch.cuda.Stream()
    options = {"device": "cuda", "output": "torch", "num_workers": 2}
    with torch.cuda.stream(side):
        streams = Loader(data, 16, transform=lambda x: torch.cuda.current_stream(), **options)
        assert set(streams) == {side}
    graph, sums = torch.cuda.CUDAGraph(), []
    for number, x in enumerate(Loader(data, 16, device="cuda", output="torch")):
        if number == 0:
            fixed = x.clone()
            fixed.sum(1)
        if number == 5:
            with torch.cuda.graph(graph):
                total = fixed.sum(1)
        if number >= 5:
            fixed.copy_(x)
            graph.replay()
            sums.append(total.clone())
    assert torch.cat(sums).tolist() == [row * WIDTH for row in range(80, 320)]


@on_gpu
def test_another_gpu_can_take_a_batch(tmp_path):
    if len(Gpu.all()) < 2:
        pytest.skip("it needs two GPUs")
    serve(tmp_path)
    torch = use_only("torch")
    torch.zeros(1, device="cuda:1")
    data = Dataset(id_file(tmp_path / "a.h5", 320, WIDTH), "x")
    rows = [x.to("cuda:1")[:, -1] for x in Loader(data, 16, device="cuda:0", output="torch")]
    assert torch.cat(rows).tolist() == list(range(320))


@on_gpu
def test_the_documented_pipeline_runs_in_flat_memory(tmp_path):
    serve(tmp_path, device="32MiB")
    cupy, used = use_only("cupy"), []
    signals = np.random.default_rng(0).random((32768, 4096), "f4").view("c8")
    data = Dataset(write(tmp_path / "signals.h5", x=signals), "x")
    with (
        Loader(data, batch_size=64, device="cuda") as loader,
        h5prefetch.Writer(tmp_path / "power.h5", "power", length=len(data)) as writer,
    ):
        for batch in loader:
            power = (batch * batch.conj()).real
            writer.append(power[:, ::2] + 1)
            used.append(cupy.get_default_memory_pool().total_bytes())
    # The writer keeps each result until its turn, so the pool's size depends on timing. Of the
    # 128 MiB of results it can keep only a ring's worth, beside a few batches of 1 MiB.
    assert max(used) <= (32 + 16) << 20
    with h5py.File(tmp_path / "power.h5") as file:
        np.testing.assert_allclose(file["power"], abs(signals[:, ::2]) ** 2 + 1, rtol=1e-5)
