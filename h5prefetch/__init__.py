"""Shuffled, zero-copy training batches from HDF5 files larger than memory.

These names are the whole public interface. Each is imported on first use, so that the daemon does
not load the client, and a training loop loads neither h5py nor CUDA.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from h5prefetch.dataset.concat import concat
    from h5prefetch.dataset.dataset import Dataset
    from h5prefetch.dataset.fields import Attr, Field, Index, Mask, Seed
    from h5prefetch.dropin.loader import DataLoader as DataLoader
    from h5prefetch.errors import Error
    from h5prefetch.loader.loader import Loader
    from h5prefetch.read import read
    from h5prefetch.writing.writer import Writer

__version__ = "0.3.0"
__all__ = [
    "Attr",
    "Dataset",
    "Error",
    "Field",
    "Index",
    "Loader",
    "Mask",
    "Seed",
    "Writer",
    "concat",
    "read",
]

# `DataLoader` is not in `__all__`, since `import *` must work without torch.
_HOMES = {
    "Attr": "dataset.fields",
    "DataLoader": "dropin.loader",
    "Dataset": "dataset.dataset",
    "Error": "errors",
    "Field": "dataset.fields",
    "Index": "dataset.fields",
    "Loader": "loader.loader",
    "Mask": "dataset.fields",
    "Seed": "dataset.fields",
    "Writer": "writing.writer",
    "concat": "dataset.concat",
    "read": "read",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `read`, as unpickling does, must not hide the function.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'h5prefetch' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"h5prefetch.{_HOMES[name]}"), name
        )
        return value
