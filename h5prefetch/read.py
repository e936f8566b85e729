"""A whole dataset, or a selection of it, in one array."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from h5prefetch.dataset.fields import encode_name
from h5prefetch.dataset.files import Path, reaching, working_directory
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.gpu.arrays import is_instance, on_device
from h5prefetch.gpu.client.reading import read_to_device
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.hdf5.worker.service import LocalWorker
from h5prefetch.model.arrays import Array
from h5prefetch.model.layout import Layout
from h5prefetch.system import in_use
from h5prefetch.system.memory import Region
from h5prefetch.transfer.selection import Selection
from h5prefetch.user.arguments import parse_select
from h5prefetch.user.outputs import host_converter, resolve


def read(
    file: Path,
    path: str | bytes,
    select: Any = None,
    *,
    device: Any = "cpu",
    output: str | None = None,
    out: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read and decode a dataset in parallel.

    Args:
        select: A slice, integer or index list for each axis. Each list acts on its own axis.
        device: "cuda" or "cuda:N" reads into GPU memory.
        output: "numpy", "torch", "cupy" or "jax". By default NumPy, or CuPy on a GPU.
        out: An array of the result's shape and type to read into, which is then returned. It may
            be on the host or on a GPU.
        storage_options: Credentials and settings, if `file` is a URL.
    """
    if str(device) == "cpu" and on_device(out):
        device = "cuda"
    name, on_gpu = resolve(output, device)
    with (
        reaching(file, storage_options) as found,
        contextlib.closing(Selection(describe(found, path), parse_select(select))) as selection,
    ):
        if on_gpu:
            return read_to_device(selection, device, name, out)
        if out is not None:
            _fill(selection, _host_view(out, selection))
            return out
        convert, array = host_converter(name), np.empty(selection.shape, selection.dtype)
        _fill(selection, array)
        return convert(array)


def describe(file: bytes, path: str | bytes) -> Layout:
    """`file` is from `reaching`."""
    if not isinstance(path, str | bytes):
        raise ArgumentTypeError(f"path must name one dataset, and {path!r} does not")
    with contextlib.suppress(OSError, ValueError):  # The catalog says what is wrong.
        status = os.stat(file)
        in_use.settle([(status.st_dev, status.st_ino)])
    matches = Catalog(LocalWorker()).describe([file], [encode_name(path)], working_directory())
    if len(matches) > 1:
        raise UsageError(f"{path!r} matches {len(matches)} datasets; name one, or use a Dataset")
    return matches[0].layout


def _fill(selection: Selection, array: Array) -> None:
    if not array.nbytes:
        return
    if array.dtype.hasobject:
        selection.fill_variable(array.reshape(-1))
    else:
        selection.fill(Region(array.reshape(-1).view(np.uint8)))


def _host_view(out: Any, selection: Selection) -> Array:
    if is_instance(out, "torch", "Tensor"):
        try:
            out = out.detach().numpy()
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"out cannot be written to: {error}") from None
    # Other kinds may give NumPy a copy, and the values would be lost with it.
    if not isinstance(out, np.ndarray):
        raise ArgumentTypeError(
            f"out must be a NumPy, torch or CuPy array, not {type(out).__name__}"
        )
    selection.check_out(out.shape, out.dtype)
    if not (out.flags.c_contiguous and out.flags.writeable):
        raise UsageError("out must be writable and C-contiguous")
    return np.asarray(out)
