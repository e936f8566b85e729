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
from h5prefetch.gpu.cuda import Gpu, Stream
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.rows import KernelMover, best_mover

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
        wanted[to] = values[rows]
        np.testing.assert_array_equal(target.to_host(), wanted)


@on_gpu
def test_small_rows_that_fit_are_gathered_on_the_card(tmp_path):
    serve(tmp_path, "2MiB", "256MiB")
    data = Dataset(id_file(tmp_path / "a.h5", 1 << 20, 3, compression="gzip"), ("x", "y"))
    for _ in range(2):
        with Loader(data, 4096, True, device="cuda") as loader:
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
def test_a_trainer_that_runs_ahead_of_its_gpu_gets_the_right_rows(options, tmp_path):
    serve(tmp_path)
    torch = use_only("torch")
    data, sums = Dataset(id_file(tmp_path / "a.h5", 1600, WIDTH), ("x", "y")), []
    for x, y in Loader(data, 16, output="torch", **options):
        assert x.is_cuda or (x.is_pinned() and y.is_pinned())
        torch.cuda._sleep(10_000_000)
        sums.append(x.to("cuda", non_blocking=True).sum(1))
    assert torch.cat(sums).tolist() == [row * WIDTH for row in range(1600)]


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
