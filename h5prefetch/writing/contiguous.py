"""A dataset whose space is allocated at once, and whose rows are written by offset."""

import logging
from typing import Any

import h5py
import numpy.typing as npt

from h5prefetch.chunks.grid import as_bytes
from h5prefetch.errors import Error
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.storage import kvikio_library
from h5prefetch.writing.batches import Rows, runs
from h5prefetch.writing.disk import write_all
from h5prefetch.writing.output_file import OutputFile
from h5prefetch.writing.spec import OutputSpec

_KVIKIO_THREADS = 2

_log = logging.getLogger("h5prefetch")


class ContiguousSink:
    """Rows go straight to their place in the file, and HDF5 takes no part."""

    def __init__(self, file: OutputFile, path: str, spec: OutputSpec) -> None:
        self._file = file
        self._row_bytes = spec.row_bytes
        self._cufile: Any = None
        self._tried_kvikio = self._refused = False
        nbytes = spec.row_bytes * (spec.length or 0)
        dataset = file.replace(path, dcpl=_early(), fill_time="never", **spec.options())
        self._offset: int = dataset.id.get_offset() if nbytes else 0
        file.reserve(self._offset, nbytes)

    def put(self, rows: Rows, values: npt.NDArray[Any]) -> None:
        for row, start, stop in runs(rows):
            write_all(self._file.fd, as_bytes(values[start:stop]), self._place(row))

    def takes_device_rows(self) -> bool:
        """Whether kvikio is there to write from GPU memory. The first call imports it."""
        if not self._tried_kvikio:
            self._tried_kvikio = True
            try:
                kvikio = kvikio_library.load(_KVIKIO_THREADS)
                self._cufile = kvikio_library.reopen(kvikio, self._file.fd, "r+", device=True)
            except Error:
                return False
            except RuntimeError as error:
                self._give_up(error)
        return self._cufile is not None and not self._refused

    def put_device(self, row: int, values: DeviceArray) -> None:
        """Write finished bytes. Only for a thread that no signal interrupts."""
        place, size = self._place(row), values.nbytes
        cause: object = "it wrote too few bytes"
        try:
            if not self._refused and self._cufile.pwrite(values, size, place).get() == size:
                return
        except RuntimeError as error:
            cause = str(error)
        # cuFile refuses some memory and some file systems. If the disk is at fault, this fails
        # too, and with the errno that kvikio leaves out.
        write_all(self._file.fd, as_bytes(values.to_host()), place)
        self._give_up(cause)

    def flush(self) -> None:
        """Every row is already with the operating system."""

    def close(self) -> None:
        if self._cufile is not None:
            self._cufile.close()

    def _give_up(self, cause: object) -> None:
        if not self._refused:
            self._refused = True
            name = self._file.name
            _log.warning("kvikio failed on %s (%s), so rows now go by way of the host", name, cause)

    def _place(self, row: int) -> int:
        return self._offset + row * self._row_bytes


def _early() -> Any:
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return properties
