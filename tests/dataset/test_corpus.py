"""Files that other people's software wrote. H5PREFETCH_CORPUS names their folder."""

import os
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

from h5prefetch import Dataset, Error, Field, Index, Loader

CORPUS = os.environ.get("H5PREFETCH_CORPUS")
FILES = [p for p in sorted(Path(CORPUS).rglob("*")) if h5py.is_hdf5(p)] if CORPUS else []


def _names(handle):
    names = []
    handle.visititems(lambda name, node: names.append(name) if hasattr(node, "shape") else None)
    return names


def _has_references(dtype):
    if dtype.names:
        return any(_has_references(dtype[name].base) for name in dtype.names)
    inner = h5py.check_vlen_dtype(dtype)
    return bool(h5py.check_ref_dtype(dtype)) or (
        isinstance(inner, np.dtype) and _has_references(inner)
    )


def _epoch(file, name, axis):
    data = Dataset(file, (Field(name, axis=axis), Index()))
    with Loader(data, max(3, len(data) // 7), shuffle=True) as loader:
        return list(loader)


@pytest.mark.skipif(not CORPUS, reason="H5PREFETCH_CORPUS is not set")
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_dataset_equals_h5py_along_its_first_and_last_axis(daemon, same, path, monkeypatch):
    monkeypatch.chdir(path.parent)  # Where h5py looks for external storage.
    with h5py.File(path, "r", locking=False) as handle:
        for name in _names(handle):
            try:
                whole = handle[name][...]
            except (OSError, TypeError, ValueError):
                with pytest.raises(Error):
                    _epoch(path, name, None)
                continue
            if isinstance(whole, h5py.Empty) or _has_references(whole.dtype):
                why = "null dataspace" if isinstance(whole, h5py.Empty) else "references"
                with pytest.raises(Error, match=why):
                    Dataset(path, Field(name, axis=None))
                continue
            for axis in {0, whole.ndim - 1} if whole.ndim else [None]:
                rows = whole[None] if axis is None else np.moveaxis(whole, axis, 0)
                batches = _epoch(path, name, axis)
                order = [number for _, numbers in batches for number in numbers.tolist()]
                assert sorted(order) == list(range(len(rows))), name
                for values, numbers in batches:
                    same(values, list(rows[numbers]) if rows.dtype.hasobject else rows[numbers])
