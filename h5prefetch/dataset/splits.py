"""Deals samples, parts or files into disjoint sets. Users' splits depend on every number here."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.model.arrays import Array, offsets
from h5prefetch.order.permutation import Permutation, key_of
from h5prefetch.user import arguments

_STREAM = int.from_bytes(b"split")
"""Keeps a split apart from the shuffle of the same seed."""
_TOLERANCE = 1e-6

Reach = Iterable[tuple[Array, Array, Array]]
"""For each series: the places of the samples with windows in it, and their first and last rows."""


def split(owners: Array, sizes: Any, seed: int, noun: str) -> list[Array]:
    """For each size, the ascending places of its samples. Those of one owner stay together."""
    _, owner, weights = np.unique(owners, return_inverse=True, return_counts=True)
    order = Permutation(len(weights), key_of(seed, _STREAM))(np.arange(len(weights)))
    cuts = _cuts(_numbers(sizes), offsets(weights[order]), noun)
    dealt = np.empty(len(order), np.int32)
    dealt[order] = np.arange(len(cuts) - 1).repeat(np.diff(cuts))
    dealt = dealt[owner]
    return [np.flatnonzero(dealt == number) for number in range(len(cuts) - 1)]


def in_order(numbers: Array, sizes: Any, reach: Reach) -> list[Array]:
    """As `split`, in runs of the samples' `numbers`. No row is in the windows of two sets."""
    _, owner, weights = np.unique(numbers, return_inverse=True, return_counts=True)
    counts = np.diff(_cuts(_numbers(sizes), offsets(weights), "sample"))
    dealt, kept = np.arange(len(counts)).repeat(counts)[owner], np.ones(len(numbers), bool)
    for places, first, last in reach:
        starts = np.full(len(counts) + 1, np.iinfo(np.int64).max)
        np.minimum.at(starts, dealt[places], first)
        later = np.minimum.accumulate(starts[::-1])[::-1][1:]
        kept[places] &= last < later[dealt[places]]
    sets = [np.flatnonzero(kept & (dealt == number)) for number in range(len(counts))]
    for number, count in enumerate(counts.tolist()):
        if count and not len(sets[number]):
            raise UsageError(
                f"the windows of all {count} samples of set {number} reach into a later set; make "
                "that set larger"
            )
    return sets


def check_apart(numbers: Array, reach: Reach) -> None:
    for one, other in _overlaps(numbers, reach):
        raise UsageError(
            f"the windows of samples {one} and {other} overlap, so a random split would put the "
            'same rows into several sets; split by="time", by="part" or by="file", or give '
            'by="sample" if that is meant'
        )


def check_sets_apart(sets: list[Array], reach: Reach, noun: str) -> None:
    dealt = np.empty(sum(map(len, sets)), np.int32)
    for number, places in enumerate(sets):
        dealt[places] = number
    for one, other in _overlaps(dealt, reach):
        raise UsageError(
            f"with continuous=True, the windows of samples {one} and {other} share rows across the "
            f"end of a {noun}, and would be in sets {dealt[one]} and {dealt[other]}; split "
            f'by="time", or leave out continuous= so that each window stays in its {noun}'
        )


def _overlaps(numbers: Array, reach: Reach) -> Iterator[tuple[int, int]]:
    """The places of samples with other numbers whose windows share a row."""
    for places, first, last in reach:
        order = np.lexsort((numbers[places], first))
        places, first, last = places[order], first[order], last[order]
        other = numbers[places[1:]] != numbers[places[:-1]]
        for at in np.flatnonzero(other & (first[1:] <= last[:-1]))[:1].tolist():
            yield places[at], places[at + 1]


def _numbers(sizes: Any) -> Array:
    listed = list(sizes) if arguments.is_list(sizes) else []
    numeric = (int, float, np.integer, np.floating)
    if not listed or not all(isinstance(each, numeric) for each in listed):
        raise ArgumentTypeError(
            f"sizes must be a list of fractions, such as [0.9, 0.1], not {sizes!r:.200}"
        )
    return np.array(listed)


def _cuts(sizes: Array, before: Array, noun: str) -> Array:
    """Where each set starts among the shuffled owners, given the samples `before` each."""
    count = len(before) - 1
    if sizes.dtype.kind in "iu" and sizes.min() >= 0 and sizes.sum() == count:
        return offsets(sizes)
    if not (sizes.min() >= 0 and abs(sizes.sum() - 1) <= _TOLERANCE):
        raise UsageError(
            f"sizes must be fractions that add up to 1, or whole numbers that add up to the "
            f"{count} {noun}s, not {sizes.tolist()}"
        )
    wanting = int(np.count_nonzero(sizes))
    if wanting > count:
        raise UsageError(
            f"{wanting} sets cannot be made of {count} {noun}{'' if count == 1 else 's'}; ask for "
            "fewer, or split by something smaller"
        )
    # The cut nearest to each fraction of the samples, but no set that was asked for is empty.
    middles = (before[:-1] + before[1:]) / 2
    nearest = middles.searchsorted(sizes.cumsum(dtype=float) / sizes.sum(dtype=float) * before[-1])
    cuts = [0]
    for size, cut in zip(sizes.tolist(), nearest.tolist(), strict=True):
        wanting -= size > 0
        cuts.append(min(max(cut, cuts[-1] + 1), count - wanting) if size else cuts[-1])
    return np.array(cuts)
