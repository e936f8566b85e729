"""The count, mean, spread and range of each field, gathered batch by batch in fixed memory."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from h5prefetch.client.channel import Channel
from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dataset.binding import Binding, SlotBatches
from h5prefetch.dataset.fields import Build
from h5prefetch.dataset.groups import BatchGroup
from h5prefetch.dataset.stored import Spec
from h5prefetch.errors import BudgetError, UsageError
from h5prefetch.model import variable
from h5prefetch.model.arrays import Array
from h5prefetch.user import arguments
from h5prefetch.user.progress import ProgressBar

_BATCH_BYTES = 2 << 20
_MOST_BATCH_SAMPLES = 1 << 16
_PROBED_SAMPLES = 16
_BLOCK = 1 << 17
"""So many values at a time stay in the processor's cache, as float64, between the steps."""
_LEAST_ROWS = 8
"""Of a block, or adding it to the totals would cost more than summing it."""
_FEW_CHANNELS = 64


@dataclass(frozen=True)
class Statistics:
    """Of one field's values, without NaNs. Each is a scalar, or an array over the kept axes."""

    count: Any
    mean: Any
    std: Any
    """Of the population, as NumPy's is."""
    min: Any
    max: Any


class Scan:
    """One pass in the files' order, planned ahead. Boxes and seeds are the same in each."""

    def __init__(self, endpoint: Endpoint, binding: Binding, subset: Array | None) -> None:
        self._endpoint, self._binding, self._subset = endpoint, binding, subset
        self._local = None if subset is None else subset.argsort(kind="stable")
        self.total = binding.count if subset is None else len(subset)
        self.done = 0

    def batches(self) -> Generator[list[Any], None, None]:
        """The fields' values, in batches as large as the daemon's budget allows."""
        if not self.total:
            return
        probe = self._group(0, _PROBED_SAMPLES)
        sample_bytes = self._binding.plan(probe).nbytes / len(probe.samples)
        # The rows of a sparse matrix are far larger once they are dense.
        made = sum(prod(n or 0 for n in shape) * t.itemsize for shape, t in self._binding.specs)
        sample_bytes = max(sample_bytes, self._binding.sample_bytes, made, 1)
        size = int(np.clip(_BATCH_BYTES // sample_bytes, 1, _MOST_BATCH_SAMPLES))
        while self.done < self.total:
            try:
                yield from self._rest(size)
            except BudgetError:
                if size == 1:
                    raise
                size = max(1, size // 4)

    def _rest(self, size: int) -> Generator[list[Any], None, None]:
        binding, first = self._binding, self._group(self.done, size)
        request = binding.open_request(
            first,
            batch_samples=len(first.samples),
            epoch_samples=self.total,
            span=None if binding.has_boxes else 0,
        )
        groups = (self._group(start, size) for start in range(self.done, self.total, size))
        with Channel(self._endpoint, request, plan=binding.plan) as channel:
            while channel.fill(groups, last=True):
                group, slot = channel.next()
                batch = SlotBatches(binding, group, slot).next()
                self.done += len(group.samples)
                yield batch

    def _group(self, start: int, size: int) -> BatchGroup:
        samples = local = np.arange(start, min(start + size, self.total))
        if self._subset is not None and self._local is not None:
            local = self._local[local]
            samples = self._subset[local]
        rng = np.random.default_rng(start)
        seeds = rng.integers(1 << 63, size=len(samples)) if self._binding.wants_seeds else None
        group = BatchGroup(samples, [0, len(samples)], local, seeds)
        group = self._binding.prepare(group, lambda _: rng)
        if group.error is not None:
            raise group.error
        return group


def gather(scan: Scan, specs: list[Spec], names: list[str], build: Build, keep: Any) -> Any:
    """`Statistics` in the fields' structure, with None for fields that are not real numbers."""
    specs = list(map(_as_array, specs))
    kept = dict(_kept_axes(keep, build(range(len(specs))), specs))
    totals = {
        field: _Totals(names[field], spec, kept.get(field, []))
        for field, spec in enumerate(specs)
        if _is_real(spec)
    }
    bar = ProgressBar("h5prefetch: statistics")
    with contextlib.closing(bar), contextlib.closing(scan.batches()) as batches:
        for batch in batches:
            for field, total in totals.items():
                total.add(batch[field])
            bar.update(scan.done, scan.total)
    return build([totals[n].result() if n in totals else None for n in range(len(specs))])


def _as_array(spec: Spec) -> Spec:
    """A sample that is one variable-length array is a row of its elements."""
    element = None if spec.shape else variable.element(spec.dtype)
    return spec if element is None else Spec((None,), element)


def _is_real(spec: Spec) -> bool:
    return spec.dtype.kind in "biuf"


def _kept_axes(keep: Any, node: Any, specs: list[Spec]) -> Iterator[tuple[int, list[int]]]:
    """For each field under a node of the structure, those of the axes that its samples have."""
    if keep is None:
        return
    if isinstance(keep, Mapping):
        for key, each in keep.items():
            if not isinstance(node, dict) or key not in node:
                known = list(node) if isinstance(node, dict) else "not in a dict"
                raise UsageError(f"keep names {key!r}, but the fields are {known}")
            yield from _kept_axes(each, node[key], specs)
        return
    listed = keep if arguments.is_list(keep) else [keep]
    axes = [arguments.integer(axis, "an axis in keep") for axis in listed]
    ranks = {field: len(specs[field].shape) for field in _fields(node) if _is_real(specs[field])}
    most = max(ranks.values(), default=0)
    for axis in axes:
        if not -most <= axis < most:
            raise UsageError(
                f"keep names axis {axis}, but the samples have at most {most} axes; count them "
                "as in data.spec, without the batch axis"
            )
    for field, rank in ranks.items():
        yield field, sorted({axis % rank for axis in axes if -rank <= axis < rank})


def _fields(node: Any) -> Iterator[int]:
    if isinstance(node, int):
        yield node
        return
    for child in node.values() if isinstance(node, dict) else node:
        yield from _fields(child)


class _Totals:
    """One field's, for each channel: a position along the kept axes.

    Each block's mean and squared deviations are merged into the running ones, so that no large
    sums of squares cancel.
    """

    def __init__(self, name: str, spec: Spec, axes: list[int]) -> None:
        self._name, self._axes, self._rank = name, axes, len(spec.shape)
        self._dtype = spec.dtype
        self._reset(tuple(spec.shape[axis] or 0 for axis in axes))
        self._is_empty = True

    def add(self, value: Any) -> None:
        """A batch, in any of its forms."""
        if isinstance(value, tuple):
            # Samples joined along their first axis are one long sample.
            if 0 in self._axes:
                raise self._varies()
            self._add(value[0][None])
        elif isinstance(value, list):
            if self._axes:
                for sample in value:
                    self._add(np.asarray(sample)[None])
            elif value:
                self._add(np.concatenate(value, axis=None))
        else:
            self._add(value if isinstance(value, np.ndarray) else value.toarray())

    def result(self) -> Statistics:
        seen = self._count > 0
        with np.errstate(invalid="ignore"):
            figures = [self._mean, np.sqrt(self._squares / self._count), self._min, self._max]
        if not seen.all():
            figures = [np.where(seen, each, np.nan) for each in figures]
        return Statistics(*(each.reshape(self._shape)[()] for each in [self._count, *figures]))

    def _reset(self, shape: tuple[int, ...]) -> None:
        self._shape, channels = shape, prod(shape)
        self._count = np.zeros(channels, np.int64)
        self._mean, self._squares = np.zeros(channels), np.zeros(channels)
        self._min, self._max = np.zeros(channels, self._dtype), np.zeros(channels, self._dtype)

    def _add(self, samples: Array) -> None:
        if not samples.size:
            return
        if self._axes and samples.ndim != self._rank + 1:
            raise self._varies()
        axes = [axis + 1 for axis in self._axes]
        shape = tuple(samples.shape[axis] for axis in axes)
        if self._is_empty:
            self._reset(shape)
        elif shape != self._shape:
            raise self._varies()
        # NumPy reduces fastest along long runs, so those are made to lie side by side.
        channels, places = prod(shape), range(len(axes))
        if channels <= _FEW_CHANNELS:
            table = np.ascontiguousarray(np.moveaxis(samples, axes, places)).reshape(channels, -1)
        else:
            last = [place - len(axes) for place in places]
            table = np.moveaxis(samples, axes, last).reshape(-1, channels).T
        step = max(_LEAST_ROWS, _BLOCK // channels)
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, table.shape[1], step):
                self._add_block(table[:, start : start + step])

    def _add_block(self, block: Array) -> None:
        """Each row is a channel."""
        low, high = np.fmin.reduce(block, axis=1), np.fmax.reduce(block, axis=1)
        self._min = low if self._is_empty else np.fmin(self._min, low)
        self._max = high if self._is_empty else np.fmax(self._max, high)
        self._is_empty = False

        values = block.astype(np.float64)
        count, total, missing = np.full(len(block), block.shape[1]), values.sum(axis=1), None
        if np.isnan(total).any():
            missing = np.isnan(values)
            values[missing] = 0
            count, total = count - missing.sum(axis=1), values.sum(axis=1)
        mean = total / np.maximum(count, 1)
        values -= mean[:, None]
        if missing is not None:
            values[missing] = 0

        share = count / np.maximum(self._count + count, 1)
        shift = mean - self._mean
        self._squares += np.einsum("ij,ij->i", values, values) + shift * share * self._count * shift
        # An infinite mean stays so, where a difference from it would be NaN.
        self._mean += np.where(np.isfinite(self._mean), shift * share, mean)
        self._count += count

    def _varies(self) -> UsageError:
        return UsageError(
            f"the samples of {self._name} differ in length along an axis in keep; keep only "
            "other axes, or give keep as a dict that leaves this field out"
        )
