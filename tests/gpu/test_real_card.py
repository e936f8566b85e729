"""What only a real GPU can show. Run with `-s` to see the figures."""

import contextlib
import gc
import mmap
import os
import sys
import time
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pytest
from standin import on_both, on_gpu, spawn, until

from h5prefetch.gpu import driver
from h5prefetch.gpu.arrays import adopt, current_stream, device_view, upload
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.segment import DeviceSegment
from h5prefetch.gpu.streams import Event, Fence, Stream
from h5prefetch.storage.backend import choose
from h5prefetch.system.memory import HostSegment
from h5prefetch.writing.writer import Writer

each_framework = pytest.mark.parametrize("output", ["torch", "cupy", "jax"])


def gpu_for(output: str) -> Gpu:
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_ENABLE_X64="1")
    pytest.importorskip(output)
    if output != "cupy":
        sys.modules["cupy"] = None  # Neither of the others may need it.
    return Gpu.find("cuda", output)


@each_framework
@on_gpu
def test_a_segment_from_another_process_opens_without_a_copy(output: str) -> None:
    segment = DeviceSegment.create(Gpu.find("cuda"), 1)
    fd = segment.export()
    assert spawn(open_every_type, output, fd, segment.size, pass_fds=[fd]).wait() == 0


def open_every_type(output: str, fd: int, size: int) -> None:
    gpu = gpu_for(output)
    segment = DeviceSegment.attach(gpu, fd, size)
    for number, code in enumerate("?bBhHiIlLefdFD"):
        values = np.arange(6).reshape(2, 3).astype(code)
        owner = segment.view(256 * number, values.nbytes)
        gpu.copy_to_device(owner.pointer, values.ctypes.data, values.nbytes, 0)
        gpu.synchronize(0)
        array = adopt(DeviceArray(owner.pointer, (2, 3), values.dtype, gpu, owner), output)
        empty = adopt(DeviceArray(owner.pointer, (0, 3), values.dtype, gpu, None), output)
        alive = weakref.ref(owner)
        assert (device_view(array).pointer, tuple(empty.shape)) == (owner.pointer, (0, 3))
        del owner
        assert alive() is not None
        np.testing.assert_array_equal(device_view(array[1]).to_host(), values[1], strict=True)
        del array
        until(lambda alive=alive: gc.collect() >= 0 and alive() is None)


@each_framework
@on_gpu
def test_a_fence_follows_the_frameworks_kernels(output: str) -> None:
    gpu = gpu_for(output)
    ones = DeviceArray.from_host(gpu, np.ones((4096, 4096), np.float32))
    array = adopt(ones, output)
    # Neither the kernels nor the overwriting use the default stream, which would order them itself.
    other, stream = Stream(gpu), partial(current_stream, "jax") if output == "jax" else None
    with side_stream(output):
        # The first round compiles, which takes so long that the kernels would have ended anyway.
        for steps in (1, 50):
            result = array
            for _ in range(steps):
                result = result @ array / 4096
            assert Fence([gpu], stream).wait(60)
        gpu.memset(ones.pointer, 0, ones.nbytes, other.handle)
        other.synchronize()
        assert (device_view(result).to_host() == 1).all()


def side_stream(output: str) -> Any:
    if output == "jax":
        return contextlib.nullcontext()  # It always computes on a stream of its own.
    cuda = sys.modules[output].cuda
    return cuda.stream(cuda.Stream()) if output == "torch" else cuda.Stream(non_blocking=True)


@each_framework
@pytest.mark.parametrize("options", [{"length": 80}, {"compression": "gzip"}], ids=str)
@on_gpu
def test_a_frameworks_batches_are_written(output: str, options: Any, tmp_path: Path) -> None:
    values = (np.arange(64).reshape(8, 8) * (1 + 2j)).astype(np.complex64)
    batch = upload(values, output, gpu_for(output))
    with Writer(tmp_path / "out.h5", "x", **options) as writer:
        for _ in range(10):
            writer.append(batch.T.conj())
            batch += 1
    with h5py.File(tmp_path / "out.h5") as file:
        expected = np.concatenate([(values + step).T.conj() for step in range(10)])
        np.testing.assert_array_equal(file["x"][:], expected, strict=True)


@on_both
def test_shared_host_memory_can_be_page_locked_writable_and_read_only() -> None:
    gpu, segment = Gpu.find("cuda"), HostSegment.create(1 << 30)
    assert gpu.context
    start = time.perf_counter()
    gpu.register(segment.pointer, segment.size)
    print(f"page-locking 1 GiB took {time.perf_counter() - start:.3f} s on {gpu}")
    # cuMemHostGetFlags is only for memory that the driver has allocated itself.
    kind = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    found = gpu.call("cuPointerGetAttribute", kind, segment.pointer)
    assert int(found) == int(driver.api().CUmemorytype.CU_MEMORYTYPE_HOST)
    gpu.unregister(segment.pointer)
    if gpu.attribute("READ_ONLY_HOST_REGISTER_SUPPORTED"):
        view = np.frombuffer(mmap.mmap(segment.export(), 1 << 20, prot=mmap.PROT_READ), np.uint8)
        gpu.call("cuMemHostRegister", view.ctypes.data, view.nbytes, 0x09)
        gpu.unregister(view.ctypes.data)


@on_both
def test_the_driver_has_events_for_a_whole_context() -> None:
    assert Event(Gpu.at(0)).record_context() == (driver.call("cuDriverGetVersion") >= 12050)


@on_both
def test_choosing_kvikio_stays_off_the_gpu() -> None:
    pytest.importorskip("kvikio")
    assert choose("kvikio", 4, 2).host.name == "kvikio"
    for gpu in Gpu.all():
        _, active = driver.call("cuDevicePrimaryCtxGetState", driver.call("cuDeviceGet", gpu.index))
        assert not active
