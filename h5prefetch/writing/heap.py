"""A dataset of variable-length values, which HDF5 itself puts in its heap."""

from typing import Any

import numpy as np
import numpy.typing as npt
from h5py import h5s

from h5prefetch.writing.batches import Rows
from h5prefetch.writing.output_file import OutputFile
from h5prefetch.writing.spec import OutputSpec


class HeapSink:
    """Like all of HDF5's own structures, the heap changes on disk only at a commit."""

    def __init__(self, file: OutputFile, path: str, spec: OutputSpec) -> None:
        self._file, self._path = file, path
        file.replace(path, **spec.options())

    def put(self, rows: Rows, values: npt.NDArray[Any]) -> None:
        # Of a row that is named twice, the last value stays.
        rows, from_end = np.unique(np.asarray(rows)[::-1], return_index=True)
        values = values[::-1][from_end]
        places = np.indices(values.shape).reshape(values.ndim, -1)
        places[0] = rows[places[0]]
        with self._file.editing():
            dataset = self._file.dataset(self._path).id
            if rows[-1] >= dataset.shape[0]:
                dataset.set_extent((int(rows[-1]) + 1, *dataset.shape[1:]))
            if values.size:
                # h5py's own indexing takes rows of one length for a further axis.
                space = dataset.get_space()
                space.select_elements(places.T)
                dataset.write(h5s.create_simple((values.size,)), space, values.reshape(-1))

    def flush(self) -> None:
        self._file.commit()

    def close(self) -> None:
        """It holds nothing."""
