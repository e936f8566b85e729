"""GPU memory as torch, CuPy and JAX arrays, and theirs as plain GPU memory.

`output` is one of those three, or `"dlpack"` for a bare `DeviceArray`. None needs another.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from h5prefetch.errors import ArgumentTypeError, DeviceError, UnsupportedError, UsageError
from h5prefetch.gpu import frameworks
from h5prefetch.gpu.cuda import DEFAULT_STREAM, Gpu
from h5prefetch.gpu.device_array import DeviceArray, check_dtype
from h5prefetch.gpu.streams import Stream
from h5prefetch.user.outputs import check_fits_jax

ALIGNMENT = 256
"""JAX refuses a pointer that is less aligned than its own allocations."""


def adopt(array: DeviceArray, output: str) -> Any:
    """`array` as the framework's own, over the same memory. An empty one holds none."""
    check_dtype(array.dtype)
    module = frameworks.load(output)
    if module is None:
        return array
    if output == "jax":
        return _to_jax(module, array)
    if not array.nbytes:
        return allocate(array.shape, array.dtype, output, array.gpu)
    if output == "torch":
        return module.from_dlpack(array.__dlpack__())
    memory = module.cuda.UnownedMemory(array.pointer, array.nbytes, array.owner, array.gpu.index)
    return module.ndarray(array.shape, array.dtype, module.cuda.MemoryPointer(memory, 0))


def _to_jax(jax: Any, array: DeviceArray) -> Any:
    gpu, dtype = array.gpu, array.dtype
    # JAX would cut such integers down in silence, and only the host can look at them.
    narrowed = dtype.kind in "iu" and jax.dtypes.canonicalize_dtype(dtype) != dtype
    if narrowed or not array.nbytes:
        return upload(array.to_host(), "jax", gpu)
    if array.pointer % ALIGNMENT:
        source, array = array, DeviceArray.empty(gpu, array.shape, dtype)
        gpu.copy_on_device(array.pointer, source.pointer, array.nbytes, DEFAULT_STREAM)
        gpu.synchronize(DEFAULT_STREAM)
    return jax.dlpack.from_dlpack(array)


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], output: str, gpu: Gpu) -> Any:
    """Memory to write into: the framework's own, where it lets that be written to."""
    module = frameworks.load(output)
    if output not in ("torch", "cupy"):
        return DeviceArray.empty(gpu, shape, dtype)
    try:
        if output == "torch":
            kind = getattr(module, dtype.name)
            return module.empty(shape, dtype=kind, device=f"cuda:{gpu.index}")
        with module.cuda.Device(gpu.index):
            return module.empty(shape, dtype)
    except (MemoryError, RuntimeError) as error:
        raise DeviceError(
            f"{gpu} has no room for {dtype} of shape {shape} ({error}). Free some of its memory, "
            "select less, or use a Loader"
        ) from error


def upload(array: npt.NDArray[Any], output: str, gpu: Gpu) -> Any:
    """A copy, which any stream may use. `array` may be reused at once."""
    # JAX reads its source after returning.
    private = np.array(array, array.dtype.newbyteorder("="), order="C")
    check_dtype(private.dtype)
    if output == "jax":
        check_fits_jax(private)
        return frameworks.load(output).device_put(private, frameworks.jax_device(gpu.index))
    return adopt(DeviceArray.from_host(gpu, private), output)


def current_stream(output: str, gpu: Gpu) -> int:
    """A stream that is behind the work which this thread has given the framework so far.

    Ask anew for each event, in the thread that uses the batches, and never from a finalizer.
    """
    module = frameworks.load(output)
    if output == "torch":
        return int(module.cuda.current_stream(gpu.index).cuda_stream)
    if output == "cupy":
        return int(module.cuda.get_current_stream(gpu.index).ptr)
    if output == "jax":
        return _jax_follower(gpu)()
    return DEFAULT_STREAM


@functools.cache
def _jax_follower(gpu: Gpu) -> Callable[[], int]:
    # JAX hides its compute stream, and may drop an input while kernels that read it are queued.
    # A trivial computation joins that queue, and exporting its result makes our stream wait.
    jax = frameworks.load("jax")
    stream = Stream(gpu)
    seed = upload(np.zeros(1, np.int32), "jax", gpu)
    step = jax.jit(lambda value: value + 1)

    def follow() -> int:
        step(seed).__dlpack__(stream=stream.handle)
        return stream.handle

    return follow


def on_device(array: object) -> bool:
    """Whether this is an array in one GPU's memory. No framework is imported to find out."""
    value: Any = array
    if is_instance(value, "torch", "Tensor"):
        return bool(value.is_cuda)
    if is_instance(value, "jax", "Array"):
        platforms = [device.platform for device in value.devices()]
        return platforms == ["gpu"] and value.sharding.memory_kind in (None, "device")
    return hasattr(value, "__cuda_array_interface__")


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def device_view(array: Any, *, writable: bool = False) -> DeviceArray:
    """The memory of a user's GPU array, which the result keeps alive.

    Values that are strided, or lazily conjugated or negated, are copied first. With `writable`
    they are an error instead, since writing to a copy would change nothing.
    """
    if not on_device(array):
        raise ArgumentTypeError(f"expected an array on one GPU, not this {type(array).__name__}")
    if isinstance(array, DeviceArray):
        return array
    if is_instance(array, "torch", "Tensor"):
        return _torch_view(array, writable)
    if is_instance(array, "cupy", "ndarray"):
        return _cupy_view(array, writable)
    if is_instance(array, "jax", "Array"):
        return _jax_view(array, writable)
    return _interface_view(array, writable)


def _torch_view(tensor: Any, writable: bool) -> DeviceArray:
    dtype = _numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if writable and plain.data_ptr() != tensor.data_ptr():
        raise _not_writable()
    gpu = Gpu.at(plain.device.index)
    stream = current_stream("torch", gpu)
    return DeviceArray(plain.data_ptr(), tuple(plain.shape), dtype, gpu, plain, stream, True)


def _cupy_view(array: Any, writable: bool) -> DeviceArray:
    if not array.flags.c_contiguous:
        if writable:
            raise _not_writable()
        with array.device:
            array = array.copy(order="C")
    gpu = Gpu.at(array.device.id)
    stream = current_stream("cupy", gpu)
    return DeviceArray(array.data.ptr, array.shape, array.dtype, gpu, array, stream, True)


def _jax_view(array: Any, writable: bool) -> DeviceArray:
    if writable:
        raise UsageError("a JAX array cannot be written to. Leave `out` out, with output='jax'")
    _numpy_dtype(array.dtype.name)
    return _interface_view(array.block_until_ready(), writable)


def _interface_view(array: Any, writable: bool) -> DeviceArray:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise UnsupportedError("a masked GPU array is not supported. Fill it first")
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    pointer, read_only = interface["data"]
    gpu = Gpu.find("cuda") if 0 in shape else Gpu.of_pointer(pointer)
    view = DeviceArray(pointer, shape, dtype, gpu, array, interface.get("stream") or DEFAULT_STREAM)
    strides = interface.get("strides")
    compact = strides is None or _is_compact(shape, strides, dtype.itemsize)
    if writable and (read_only or not compact):
        raise _not_writable()
    return view if compact else _compacted(view, strides)


def _is_compact(shape: tuple[int, ...], strides: tuple[int, ...], step: int) -> bool:
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != step:
            return 0 in shape
        step *= length
    return True


def _compacted(view: DeviceArray, strides: tuple[int, ...]) -> DeviceArray:
    # With no framework there is no kernel to gather with, so the values go by way of the host.
    reach = [(length - 1) * stride for length, stride in zip(view.shape, strides, strict=True)]
    low = sum(step for step in reach if step < 0)
    size = sum(map(abs, reach)) + view.dtype.itemsize
    span = DeviceArray(view.pointer + low, (size,), np.dtype("u1"), view.gpu, view, view.stream)
    values = np.ndarray(view.shape, view.dtype, span.to_host(), -low, strides)
    return DeviceArray.from_host(view.gpu, values)


def _numpy_dtype(name: str) -> np.dtype[Any]:
    # ml_dtypes teaches NumPy names such as bfloat16, so asking NumPy would prove nothing.
    known = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}
    if name not in known:
        raise UnsupportedError(f"HDF5 and NumPy have no {name}. Cast the array, say to float32")
    return np.dtype(name)


def _not_writable() -> UsageError:
    return UsageError("`out` must be writable and C-contiguous, and not a conjugated view")
