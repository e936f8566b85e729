"""Who decodes what, among nodes that fill one entry of a named folder.

A table's strips are cut into lots. A node says that it is decoding one by making an empty file,
and sets that file's size to how far it has got. Others go on to another lot, and when none is left,
they watch those that they wait for. One that gets on too slowly is taken over, be its node dead,
stopped or slow. None of this is a lock: if two nodes decode one lot, only time is lost. No node
reads another's clock.
"""

import contextlib
import os
import time
from collections.abc import Collection, Sequence

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.storage.cache_entry import NamedEntry

PATIENCE_SECONDS = 5.0
"""The least time for which a lot is watched."""
_USUAL_SPEED = 100 << 20
"""Bytes a second, for a node that has not yet timed a lot of its own."""
_SLOWER = 4
"""A lot is late if it would take so many more times of watching to end."""
_MOST_WATCHED = 16
_DONE = 1000
_LOTS_A_RANK = 2
"""So that a quick node can relieve a slow one without doing anything twice."""
_LOT_BYTES, _MOST_LOTS = 4 << 30, 1024


class Lots:
    """Its methods block, and raise OSError."""

    def __init__(self, entry: NamedEntry, strips: int, nbytes: int, world_size: int) -> None:
        count = min(strips, _MOST_LOTS, max(_LOTS_A_RANK * world_size, nbytes // _LOT_BYTES))
        self._entry, self._world_size = entry, world_size
        self.edges: Array = np.arange(count + 1) * strips // count
        self.held: int | None = None
        self._patience = max(PATIENCE_SECONDS, nbytes / count / _USUAL_SPEED)
        self._attempt = self._reported = 0
        self._began = 0.0
        self._watched: dict[int, tuple[int, int, float]] = {}
        """By lot: the attempt, how far it had got, and when."""

    def order(self, lots: Collection[int], ranks: Collection[int], steal: bool) -> list[int]:
        """These ranks' own share, and then the others' from the far end of the nearest."""
        count, world = len(self.edges) - 1, self._world_size
        own = sorted(lot for lot in lots if lot * world // count in ranks)
        first = min(ranks) * count // world
        rest = sorted(set(lots).difference(own), key=lambda lot: (first - 1 - lot) % count)
        return own + rest * steal

    def take(self, wanted: Sequence[int]) -> int | None:
        """The first lot that was free at the last listing, or else one that is late."""
        attempts: dict[str, int] = {}
        for name in self._entry.names:
            lot, _, rest = name.removesuffix(".taken").partition(".")
            if name.endswith(".taken") and rest.isdecimal():
                attempts[lot] = max(attempts.get(lot, 0), int(rest))
        taken = {lot: attempts.get(self._name(lot)) for lot in wanted}
        for number, attempt in taken.items():
            if attempt is None and self._try(number, 0):
                return number
        for number, attempt in list(taken.items())[:_MOST_WATCHED]:
            if attempt is not None and self._is_late(number, attempt):
                return number if self._try(number, attempt + 1) else None
        return None

    def report(self, share: float) -> None:
        if self.held is not None and (done := int(min(share * _DONE, _DONE - 1))) > self._reported:
            self._reported = done
            with contextlib.suppress(OSError):
                os.truncate(self._path(self.held, self._attempt), done)

    def release(self) -> None:
        if self.held is not None:
            self._patience = max(self._patience, time.monotonic() - self._began)
            for attempt in range(self._attempt + 1):
                self._entry.remove(os.path.basename(self._path(self.held, attempt)))
            self.held = None

    def _try(self, lot: int, attempt: int) -> bool:
        try:
            os.close(self._entry.create(os.path.basename(self._path(lot, attempt))))
        except FileExistsError:
            # A listing that is out of date must not keep this lot from being watched.
            self._entry.names = [*self._entry.names, os.path.basename(self._path(lot, attempt))]
            return self._is_late(lot, attempt) and self._try(lot, attempt + 1)
        self.held, self._attempt, self._reported = lot, attempt, 0
        self._began = time.monotonic()
        return True

    def _is_late(self, lot: int, attempt: int) -> bool:
        watched, before, since = self._watched.get(lot, (-1, 0, 0.0))
        # Nodes that take over each other's lots would never finish, so each gets longer.
        if watched > attempt or (
            watched == attempt and time.monotonic() - since < self._patience * (attempt + 1)
        ):
            return watched > attempt
        done = 0
        # Opening it makes NFS ask the server, where `stat` may answer from its cache.
        with contextlib.suppress(OSError), open(self._path(lot, attempt), "rb") as file:
            done = os.fstat(file.fileno()).st_size
        self._watched[lot] = attempt, done, time.monotonic()
        return watched == attempt and _SLOWER * (done - before) < _DONE - done

    def _name(self, lot: int) -> str:
        return f"{self.edges[lot]}-{self.edges[lot + 1]}"

    def _path(self, lot: int, attempt: int) -> str:
        return os.path.join(self._entry.path, f"{self._name(lot)}.{attempt}.taken")
