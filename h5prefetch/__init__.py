"""Shuffled, zero-copy training batches from HDF5 files larger than memory.

These names are the whole public interface. Each is imported on first use, so that the daemon does
not load the client, and a training loop loads neither h5py nor CUDA.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from h5prefetch.client.dataset import Dataset
    from h5prefetch.client.fields import Attr, Field, Index, Mask
    from h5prefetch.client.loader import Loader
    from h5prefetch.errors import Error
    from h5prefetch.reading.read import read
    from h5prefetch.writing.writer import Writer

__version__ = "0.1.0"
__all__ = ["Attr", "Dataset", "Error", "Field", "Index", "Loader", "Mask", "Writer", "read"]

_HOMES = {
    "Attr": "client.fields",
    "Dataset": "client.dataset",
    "Error": "errors",
    "Field": "client.fields",
    "Index": "client.fields",
    "Loader": "client.loader",
    "Mask": "client.fields",
    "Writer": "writing.writer",
    "read": "reading.read",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'h5prefetch' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"h5prefetch.{_HOMES[name]}"), name
        )
        return value
