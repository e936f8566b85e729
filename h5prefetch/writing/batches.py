"""Turns a user's batch and rows into plain arrays, or says what is wrong with them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from h5prefetch.errors import ArgumentTypeError, OutOfRangeError, UsageError
from h5prefetch.gpu.arrays import device_view, is_instance, on_device
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.writing.spec import OutputSpec

Batch = npt.NDArray[Any] | DeviceArray
Rows = range | npt.NDArray[np.int64]
"""A range always has step 1."""


class TooManyRowsError(OutOfRangeError, UsageError):
    """Rows beyond a Writer's `length`."""


def as_batch(value: Any) -> Batch:
    """The same values, and where possible the same memory."""
    if not (batch := _view(value)).shape:
        raise UsageError(f"a batch is one array with rows along its first axis, not {value!r:.80}")
    return batch


def as_rows(rows: Any, count: int, length: int) -> Rows:
    """The `count` rows that a slice or an index array names."""
    result = _slice_rows(rows, length) if isinstance(rows, slice) else _index_rows(rows, length)
    if len(result) != count:
        beyond = isinstance(rows, slice) and (rows.stop or 0) > length
        raise (TooManyRowsError if beyond else UsageError)(
            f"the batch has {count} rows, but `rows` names {len(result)} of the dataset's {length}"
        )
    return result


def fitted(batch: Batch, spec: OutputSpec, chosen_dtype: bool) -> Batch:
    """The batch, once it is known to suit the dataset."""
    if batch.shape[1:] != spec.sample_shape:
        raise UsageError(
            f"a batch of shape {batch.shape} has samples of shape {batch.shape[1:]}, but the "
            f"dataset's have shape {spec.sample_shape}. Its first axis counts rows. For rows of "
            "unequal lengths, give the Writer sample_shape=(None,)"
        )
    return castable(batch, spec.dtype, chosen_dtype)


def castable(batch: Batch, target: np.dtype[Any], chosen_dtype: bool) -> Batch:
    """The batch, once it is known that a cast to `target` loses nothing unasked."""
    source = batch.dtype
    if source.names and _moves_members(source, target):
        raise ArgumentTypeError(
            f"a batch of {source} has its members in another order than a dataset of {target}, "
            "and NumPy would cast them by position. Give them in the dataset's order"
        )
    # NumPy calls it safe to cast 64-bit integers to floats, though those beyond 2**53 are rounded.
    rounds = source.kind in "iu" and source.itemsize == 8 and target.kind in "fc"
    same_family = (source.kind == "S") == (target.kind == "S")
    if np.can_cast(source, target, "safe") and same_family and not rounds:
        return batch
    if chosen_dtype and target.kind in "fc" and np.can_cast(source, target, "same_kind"):
        return batch  # Asking for a narrower float is asking for rounding.
    if source.kind in "iu" and (target.kind in "iu" or (rounds and np.can_cast(source, target))):
        values = host_array(batch)
        low, high = (-(2**53), 2**53) if rounds else (np.iinfo(target).min, np.iinfo(target).max)
        if not values.size or low <= int(values.min()) <= int(values.max()) <= high:
            return values
    raise ArgumentTypeError(
        f"a batch of {source} would lose data in a dataset of {target}. Cast it first, or give "
        "the Writer another dtype"
    )


def runs(rows: Rows, stride: int | None = None) -> Iterator[tuple[int, int, int]]:
    """Each stretch of consecutive rows, as its first row and its bounds within `rows`.

    With `stride`, none crosses a multiple of that.
    """
    if isinstance(rows, range):
        cuts = list(range(stride - rows.start % stride, len(rows), stride)) if stride else []
    else:
        breaks = np.diff(rows) != 1
        cuts = (
            np.flatnonzero(breaks | (rows[1:] % stride == 0) if stride else breaks) + 1
        ).tolist()
    for start, stop in zip([0, *cuts], [*cuts, len(rows)], strict=True):
        yield int(rows[start]), start, stop


def host_array(value: Any) -> npt.NDArray[Any]:
    batch = _view(value)
    return batch.to_host() if isinstance(batch, DeviceArray) else batch


def _moves_members(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    names = target.names or ()
    return any(
        (ours != theirs and ours in names) or _moves_members(source[ours].base, target[theirs].base)
        for ours, theirs in zip(source.names or (), names, strict=False)
    )


def _view(value: Any) -> Batch:
    is_torch = is_instance(value, "torch", "Tensor")
    # HDF5 and NumPy have no bfloat16, and float32 holds it exactly.
    if str(getattr(value, "dtype", "")) in ("bfloat16", "torch.bfloat16"):
        value = value.float() if is_torch else value.astype("float32")
    if on_device(value):
        return device_view(value)
    if is_instance(value, "numpy.ma", "MaskedArray") and b"\1" in value.mask.tobytes():
        raise ArgumentTypeError(
            "HDF5 has no masks, so what a batch has masked would be stored as data. Say what to "
            "store in its place, as batch.filled(np.nan) does"
        )
    try:
        return np.asarray(value.numpy(force=True) if is_torch else value)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"expected one array, not this {type(value)}: {error}") from error


def _slice_rows(rows: slice, length: int) -> Rows:
    try:
        chosen = range(length)[rows]
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"rows cannot be {rows}: {error}") from None
    return chosen if chosen.step == 1 else np.arange(chosen.start, chosen.stop, chosen.step)


def _index_rows(rows: Any, length: int) -> Rows:
    indices = host_array(rows)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise ArgumentTypeError(f"rows must be a slice or a list of integers, not {rows!r:.80}")
    if not indices.size:
        return range(0)
    for row in (int(indices.min()), int(indices.max())):
        if not -length <= row < length:
            raise TooManyRowsError(
                f"row {row} is outside a dataset of length {length}. In a subset, Index() counts "
                "through the whole, and Index(local=True) through the subset"
            )
    result = indices.astype(np.int64) % length
    return range(result[0], result[-1] + 1) if (np.diff(result) == 1).all() else result
