"""An array in GPU memory that belongs to no framework, and that any of them can adopt."""

import ctypes
import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from h5prefetch.errors import OutOfRangeError, UnsupportedError
from h5prefetch.gpu.cuda import DEFAULT_STREAM, Gpu, on_collection
from h5prefetch.gpu.streams import free_when_unused

_DLPACK_CUDA = 2


@dataclasses.dataclass(frozen=True, eq=False)
class DeviceArray:
    """A C-contiguous array on a GPU. It keeps `owner` alive, and `owner` keeps the memory."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    gpu: Gpu
    owner: object = dataclasses.field(repr=False)
    stream: int = DEFAULT_STREAM
    """Work queued on this stream sees the array's values."""
    ordered: bool = False
    """Whether the owner reuses or frees the memory only behind what is queued on `stream`.
    If not, wait for a copy to end before going back to the owner."""

    @classmethod
    def empty(cls, gpu: Gpu, shape: tuple[int, ...], dtype: npt.DTypeLike) -> "DeviceArray":
        """New private memory, aligned to 256 bytes and freed with the last view."""
        dtype = np.dtype(dtype)
        memory = _Allocation(gpu, math.prod(shape) * dtype.itemsize)
        return cls(memory.pointer, shape, dtype, gpu, memory)

    @classmethod
    def from_host(cls, gpu: Gpu, array: npt.NDArray[Any]) -> "DeviceArray":
        """A copy, which has ended when this returns."""
        array = np.asarray(array, order="C")
        result = cls.empty(gpu, array.shape, array.dtype)
        gpu.copy_to_device(result.pointer, array.ctypes.data, array.nbytes, DEFAULT_STREAM)
        gpu.synchronize(DEFAULT_STREAM)
        return result

    def to_host(self) -> npt.NDArray[Any]:
        result = np.empty(self.shape, self.dtype)
        self.gpu.copy_to_host(result.ctypes.data, self.pointer, self.nbytes, self.stream)
        self.gpu.synchronize(self.stream)
        return result

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def view(self, offset: int, nbytes: int) -> "DeviceArray":
        """A flat run of this array's bytes."""
        if offset < 0 or nbytes < 0 or offset + nbytes > self.nbytes:
            raise OutOfRangeError(f"{nbytes} bytes at {offset} are outside {self.nbytes} bytes")
        return dataclasses.replace(
            self, pointer=self.pointer + offset, shape=(nbytes,), dtype=np.dtype(np.uint8)
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.pointer if self.nbytes else 0, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
            "stream": self.stream or None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.gpu.index

    def __dlpack__(self, *, stream: object = None, max_version: object = None) -> object:
        if self.stream:
            self.gpu.synchronize(self.stream)
        return capsule(self.pointer, self.shape, self.dtype, self.__dlpack_device__(), self.owner)


def check_dtype(dtype: np.dtype[Any]) -> None:
    """Raise unless the frameworks have this type."""
    widest = 16 if dtype.kind == "c" else 8
    if dtype.kind not in "biufc" or dtype.itemsize > widest or not dtype.isnative:
        raise UnsupportedError(f"a GPU array cannot hold {dtype}. Cast it, or use device='cpu'")


def capsule(
    pointer: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    device: tuple[int, int],
    owner: object,
) -> object:
    """A DLPack capsule that keeps `owner` alive until its consumer lets go.

    Consumers call the deleter from any thread, during exceptions and at exit, which a ctypes
    callback does not survive. So NumPy builds the capsule, over an array that it never reads,
    and only the device is then corrected.
    """
    result = np.asarray(_Address(pointer, shape, dtype, owner)).__dlpack__()
    head = _TensorHead.from_address(_capsule_pointer(result, b"dltensor"))
    head.device_type, head.device_id = device
    return result


class _Address:
    def __init__(
        self, pointer: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (pointer, False),
            "shape": shape,
            "typestr": dtype.str,
        }


class _TensorHead(ctypes.Structure):
    """How an unversioned DLManagedTensor begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Allocation:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self.pointer = int(gpu.call("cuMemAlloc", max(nbytes, 1)))
        on_collection(self, free_when_unused, partial(gpu.call, "cuMemFree", self.pointer))
