"""What an epoch of a full shuffle will cost, with the disk cache and without."""

import asyncio
from math import prod
from typing import NamedTuple

from h5prefetch.client.endpoint import fetch_status
from h5prefetch.daemon import config, disk_choice
from h5prefetch.errors import DaemonError
from h5prefetch.model import dtypes
from h5prefetch.model.layout import Layout
from h5prefetch.model.selection import View
from h5prefetch.model.sizes import format_size
from h5prefetch.planner.disk import can_keep
from h5prefetch.planner.table import Table

_WINDOW_SHARE = 0.85
"""Of the budget, once buffers and the batches in the trainer's hands have had theirs."""


class Caches(NamedTuple):
    memory: int
    disk: int
    disk_folder: str
    disk_off: str

    @classmethod
    def of(cls, socket: str | None) -> "Caches":
        """Those of the daemon which a loader would use."""
        try:
            status = fetch_status(socket)
        except DaemonError:
            if socket:
                raise
        else:
            if socket or not status.private:
                disk = status.disk_bytes_limit, status.disk_folder, status.disk_off
                return cls(status.host_bytes_limit, *disk)
        settings = asyncio.run(config.load())
        choice = disk_choice.choose(settings)
        return cls(settings.host_cache, choice.limit, choice.folder, choice.off)


class Forecast:
    """For one field that has the budget to itself. Its largest part stands for all."""

    def __init__(self, largest: Layout, nbytes: int, axis: int, caches: Caches) -> None:
        self._layout, self._nbytes, self._axis, self._caches = largest, nbytes, axis, caches
        axes = (axis,) if -len(largest.shape) <= axis < len(largest.shape) else ()
        dtype = dtypes.encode(dtypes.native(dtypes.decode(largest.dtype)))
        self._table = Table([largest], View(axes, (), dtype))
        self._geometry = self._table.geometries[0]
        if self._geometry.variable:  # Only the references to the values are cached.
            values = prod(largest.shape) * largest.element_bytes
            rows = self._table.cached_bytes
            nbytes = self._nbytes = nbytes * rows // max(1, rows + values)
        share = _WINDOW_SHARE * caches.memory / max(1, nbytes)
        self._fits = share >= 1
        # A visit comes a window's length after the last, plus the wait for the band's next row.
        self._decodes = max(1.0, 1 / (share + 1 / self._geometry.band_rows))

    @property
    def decodes(self) -> str:
        """Of each chunk in an epoch, with no disk cache."""
        if self._geometry.contiguous:
            return "none"
        return "once" if self._fits else f"{self._decodes:.1f}"

    def advice(self) -> list[str]:
        """It names no dataset, so that it can be shared."""
        layout, geometry, advice = self._layout, self._geometry, []
        if layout.storage == "fallback":
            advice.append(
                f"read through h5py in worker processes, which is slower: {layout.reason}."
            )
        if (needed := geometry.chunk_bytes * geometry.buffer_factor) > self._caches.memory:
            advice.append(
                f"its chunks are too large; raise the budget above {format_size(needed)}."
            )
        elif not (self._fits or geometry.as_runs) and (said := self._epochs()):
            advice.append(f"it does not fit the budget. {said}")
        if layout.chunks and geometry.chunk_bytes < 4096 and prod(geometry.grid) > 100_000:
            advice.append("its chunks are tiny and many, so the fixed cost of each sets the speed.")
        if layout.shape and not geometry.cut.axes:
            advice.append(f"it has no axis {self._axis}, and is counted as one sample.")
        return advice

    def _epochs(self) -> str:
        geometry, said = self._geometry, []
        kept, work = can_keep(self._table), format_size(int(self._decodes * self._nbytes))
        if self._decodes >= 1.5:
            noun, verb = ("block", "read") if geometry.contiguous else ("chunk", "decoded")
            unless = "without the disk cache " * kept
            said.append(
                f"{geometry.band_rows:,} samples share each {noun}, so {unless}"
                f"a full shuffle has each {verb} about {self._decodes:.1f} times: {work} an epoch."
            )
        elif kept:
            said.append(f"Without the disk cache, each epoch decodes about {work}.")
        if kept:
            said.append(self._with_disk())
        if self._decodes >= 1.5:
            said.append(
                f"A budget of {format_size(int(self._nbytes / _WINDOW_SHARE))} holds it all, and "
                'shuffle="chunks" takes one pass an epoch with less mixing.'
            )
        return " ".join(said)

    def _with_disk(self) -> str:
        caches, size = self._caches, format_size(self._nbytes)
        whole = f"the first epoch decodes each chunk once, and later ones only read {size} back"
        if caches.disk_off:
            return (
                f"The disk cache is off, and would help: with it {whole}. Why: {caches.disk_off}."
            )
        where = f"the disk cache (up to {format_size(caches.disk)} in {caches.disk_folder})"
        if (share := caches.disk / self._nbytes) >= 1:
            return f"With {where}, {whole}."
        rest = format_size(int((1 - share) * self._decodes * self._nbytes))
        return (
            f"With {where}, which holds {share:.0%} of it, later epochs decode at most about "
            f"{rest}; raise {disk_choice.SET_SIZE} to {size} for none."
        )
