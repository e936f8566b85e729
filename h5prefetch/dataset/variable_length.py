"""Makes a batch of variable-length values from the bytes and edges that the daemon delivers."""

from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from h5prefetch.client.delivery import Contents, MakeArray, Shape
from h5prefetch.model import variable
from h5prefetch.model.arrays import Array, Type, offsets, run_edges

_BYTE = np.dtype("V1")
"""No framework has this type, so an array of it stays a NumPy array on the host."""


class VariableBatch:
    """The samples that start at `firsts`, counted in values, each with the type of its part."""

    def __init__(
        self,
        contents: Contents,
        firsts: list[int],
        types: list[Type],
        kinds: Array,
        make: MakeArray,
    ) -> None:
        known = offsets([]) if contents.value_edges is None else contents.value_edges
        edges = known[firsts[0] : firsts[-1] + 1]
        start, stop = int(edges[0]), int(edges[-1])
        if contents.overflow is not None:
            self._data = contents.overflow[start:stop].copy()
        else:
            self._data = make(contents, start, (stop - start,), _BYTE).view(np.uint8)
        self._edges: Array = edges - start
        self._firsts = [first - firsts[0] for first in firsts]
        self._types, self._kinds = types, kinds

    def joined(self, element: Type) -> tuple[Array, Array] | None:
        """`(values, offsets)` with no copy, if they are stored in this type."""
        if any(variable.flat_element(dtype) != element for dtype in self._types):
            return None
        return self._data.view(element), self._edges // element.itemsize

    def samples(self, shapes: list[Shape], cast: Callable[[Any], Any] | None) -> list[Any]:
        """As h5py gives them."""
        found: list[Any] = []
        edges, firsts = self._edges.tolist(), self._firsts
        for a, b in pairwise(run_edges(self._kinds).tolist()):
            dtype = self._types[self._kinds[a]]
            values = variable.from_bytes(self._data, edges[firsts[a] : firsts[b] + 1], dtype)
            found += _shaped(values, shapes[a:b], dtype) if any(shapes[a:b]) else values
        return list(map(cast, found)) if cast else found


def _shaped(values: list[Any], shapes: list[Shape], dtype: Type) -> list[Any]:
    samples, at = [], 0
    for shape in shapes:
        own = values[at : (at := at + prod(shape))]
        samples.append(variable.as_array(own, dtype, shape) if shape else own[0])
    return samples
