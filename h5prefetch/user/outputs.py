"""Which framework's arrays the user gets, and how host memory becomes one with no copy."""

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from h5prefetch.errors import MissingPackageError, UsageError
from h5prefetch.model.arrays import Array

_HOST, _DEVICE = ("numpy", "torch", "jax"), ("cupy", "torch", "jax", "dlpack")


def resolve(output: str | None, device: Any) -> tuple[str, bool]:
    """The framework, and whether the arrays are in GPU memory."""
    if not re.fullmatch(r"cpu(:\d+)?|cuda(:\d+)?", str(device)):
        raise UsageError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
    on_gpu = str(device).startswith("cuda")
    choices = _DEVICE if on_gpu else _HOST
    if output is None:
        return choices[0], on_gpu
    if output not in choices:
        raise UsageError(
            f"output={output!r} is not possible with device={str(device)!r}; use one of "
            f"{', '.join(map(repr, choices))}"
        )
    return output, on_gpu


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Whether frameworks have this type. Others stay on the host as NumPy arrays."""
    return dtype.kind in "biufc" and dtype.char not in "gG"


def host_converter(output: str) -> Callable[[Array], Any]:
    if output == "numpy":
        return lambda array: array
    try:
        module = importlib.import_module(output)
    except ImportError as error:
        raise MissingPackageError(
            f'output="{output}" needs {output}, which cannot be imported ({error}); install it '
            f"with `pip install {output}`"
        ) from None
    convert = module.from_numpy if output == "torch" else functools.partial(_to_jax, module)
    return lambda array: convert(array) if is_numeric(array.dtype) else array


def narrows(output: str | None) -> bool:
    """Whether it holds 64-bit values in 32 bits."""
    return output == "jax" and not importlib.import_module("jax").config.jax_enable_x64


def check_fits_jax(array: Array) -> None:
    if array.dtype.kind in "iu" and array.itemsize == 8 and array.size and narrows("jax"):
        bounds = np.iinfo(f"{array.dtype.kind}4")
        for value in array.min(), array.max():
            if not bounds.min <= int(value) <= bounds.max:
                raise UsageError(
                    f"JAX would turn {value} into another number, since its integers have 32 bits; "
                    'call jax.config.update("jax_enable_x64", True), or use output="numpy"'
                )


def _to_jax(jax: Any, array: Array) -> Any:
    """An array on the host that is not committed to it, and so moves to wherever it is used.

    DLPack, or naming the device, would commit it, and a jitted step would follow it to the CPU.
    """
    check_fits_jax(array)
    with jax.default_device(_jax_host(jax)):
        return jax.device_put(array, may_alias=True)


@functools.cache
def _jax_host(jax: Any) -> Any:
    # Not before the first batch, since asking starts every backend.
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return None
