import gc
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
from standin import Card, on_both, on_standin, until

from h5prefetch.errors import ArgumentTypeError, DeviceError, UnsupportedError, UsageError
from h5prefetch.gpu import frameworks
from h5prefetch.gpu.arrays import adopt, device_view, upload
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray, capsule
from h5prefetch.gpu.segment import DeviceSegment

CPU = (1, 0)


class Exported:
    """Host memory in a capsule that is made exactly as a GPU's is."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU

    def __dlpack__(self, **_: object) -> object:
        return capsule(self.memory.ctypes.data, self.memory.shape, self.memory.dtype, CPU, self)


def aligned(values: np.ndarray) -> np.ndarray:
    memory = np.empty(values.nbytes + 256, np.uint8)
    result = np.ndarray(values.shape, values.dtype, memory, -memory.ctypes.data % 256)
    result[...] = values
    return result


def foreign(array: Any, **changes: Any) -> SimpleNamespace:
    interface = array.__cuda_array_interface__ | changes
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


@pytest.mark.parametrize("code", "?bBhHiIlLefdFD")
def test_torch_adopts_a_capsule_and_keeps_its_owner_for_every_view(code: str) -> None:
    torch = pytest.importorskip("torch")
    source = Exported(np.arange(6).reshape(2, 3).astype(code))
    expected, pointer, alive = (
        source.memory[1].copy(),
        source.memory.ctypes.data,
        weakref.ref(source),
    )
    tensor = torch.from_dlpack(source.__dlpack__())
    assert tensor.data_ptr() == pointer
    row = tensor[1]
    del source, tensor
    assert alive() is not None
    np.testing.assert_array_equal(row.numpy(), expected, strict=True)
    del row
    assert alive() is None


@on_standin
def test_jax_adopts_a_capsule_and_keeps_its_owner() -> None:
    jax = pytest.importorskip("jax")
    for code in "?bHiefF":
        source = Exported(aligned(np.arange(6).reshape(2, 3).astype(code)))
        alive, array = weakref.ref(source), jax.dlpack.from_dlpack(source)
        assert array.unsafe_buffer_pointer() == source.memory.ctypes.data
        assert (array.dtype, array.shape) == (np.dtype(code), (2, 3))
        del source
        assert alive() is not None
        del array
        gc.collect()
        assert alive() is None
    with pytest.raises(DeviceError, match="built without CUDA"):
        frameworks.load("jax")


@on_standin
def test_a_wrapped_array_is_on_its_gpu_and_holds_its_memory(card: Card) -> None:
    gpu = Gpu.find("cuda:1")
    view = DeviceSegment.create(gpu, 1).view(256, 24)
    array = adopt(DeviceArray(view.pointer, (2, 3), np.dtype("f4"), gpu, view), "dlpack")
    assert array.__dlpack_device__() == (2, 1)
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(array)
    for dtype in (">f4", "S4", np.longdouble):
        with pytest.raises(UnsupportedError):
            adopt(DeviceArray(view.pointer, (1,), np.dtype(dtype), gpu, view), "dlpack")
    unconsumed = array.__dlpack__()
    del view, array
    assert card.mapped() > 0
    del unconsumed
    until(lambda: card.mapped() == 0)


@on_both
def test_any_cuda_array_is_seen_in_place_or_else_compacted() -> None:
    gpu, values = Gpu.all()[-1], np.arange(12, dtype=">i4").reshape(3, 4)
    array = upload(values, "dlpack", gpu)
    view = device_view(foreign(array, strides=(16, 4), stream=2), writable=True)
    assert (view.pointer, view.gpu, view.stream, view.ordered) == (array.pointer, gpu, 2, False)
    assert view.to_host().tolist() == values.tolist()
    turned = foreign(array, shape=(4, 3), strides=(4, -16), data=(array.pointer + 32, False))
    assert device_view(turned).to_host().tolist() == values[::-1].T.tolist()
    for unwritable in (turned, foreign(array, data=(array.pointer, True))):
        with pytest.raises(UsageError, match="writable and C-contiguous"):
            device_view(unwritable, writable=True)
    assert device_view(foreign(upload(values[:0], "dlpack", gpu))).to_host().shape == (0, 4)
    with pytest.raises(DeviceError, match="not in GPU memory"):
        device_view(foreign(array, data=(values.ctypes.data, False)))
    with pytest.raises(ArgumentTypeError):
        device_view(values)
