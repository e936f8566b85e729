"""Imports torch, CuPy or JAX for use on a GPU, and asks each which GPU is current.

The output `"dlpack"` stands for no framework at all.
"""

import importlib
import sys
from typing import Any

from h5prefetch.errors import DeviceError, MissingPackageError, UsageError
from h5prefetch.gpu.driver import INSTALL

_INSTALL = {
    "torch": "pip install torch",
    "cupy": f"{INSTALL}. With output='torch' or output='jax' it is not needed",
    "jax": "pip install 'jax[cuda13]'",
}
_loaded: dict[str, Any] = {}


def require(output: str) -> None:
    """Raise if the framework is known to be unfit before CUDA starts. This does not start it."""
    if output != "dlpack":
        module = _import(output)
        if output == "torch" and not module.backends.cuda.is_built():
            raise _unfit(output, module)


def load(output: str) -> Any:
    """The framework's module, proven to have GPU support. None for `"dlpack"`."""
    if output == "dlpack":
        return None
    if output not in _loaded:
        module = _import(output)
        if not _has_gpu(output, module):
            raise _unfit(output, module)
        _loaded[output] = module
    return _loaded[output]


def current_device(output: str) -> int | None:
    """The number of the framework's current GPU, in this thread."""
    module = load(output)
    if output == "torch":
        return int(module.cuda.current_device())
    if output == "cupy":
        return int(module.cuda.runtime.getDevice())
    if output == "jax":
        device = module.config.jax_default_device
        if getattr(device, "platform", None) != "gpu":
            device = module.local_devices(backend="cuda")[0]
        return int(device.local_hardware_id)
    return None


def only_jax() -> bool:
    """Whether JAX has started on a GPU, and neither of the others has. This starts nothing."""
    if not any(f"jax_plugins.xla_cuda{version}" in sys.modules for version in (12, 13)):
        return False
    torch = sys.modules.get("torch")
    return not (sys.modules.get("cupy") or (torch and torch.cuda.is_initialized()))


def empty_caches() -> None:
    """Have the frameworks give the driver back the GPU memory that they keep for reuse."""
    if torch := _loaded.get("torch"):
        torch.cuda.empty_cache()
    if cupy := _loaded.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()


def jax_device(index: int) -> Any:
    for device in load("jax").local_devices(backend="cuda"):
        if device.local_hardware_id == index:
            return device
    raise DeviceError(f"JAX does not use cuda:{index}. Choose one of jax.local_devices()")


def _import(output: str) -> Any:
    if output not in _INSTALL:
        raise UsageError(f"output on a GPU must be 'torch', 'cupy' or 'jax', not {output!r}")
    try:
        return importlib.import_module(output)
    except ImportError as error:
        raise MissingPackageError(
            f"output={output!r} needs {output} ({error}): {_INSTALL[output]}"
        ) from error


def _unfit(output: str, module: Any) -> DeviceError:
    return DeviceError(
        f"{output} {module.__version__} cannot use the GPU: it was built without CUDA, or "
        "for a newer driver. Install a build that suits the driver, or use device='cpu'"
    )


def _has_gpu(output: str, module: Any) -> bool:
    try:
        if output == "jax":
            return bool(module.local_devices(backend="cuda"))
        return bool(module.cuda.is_available())
    except RuntimeError:
        return False
