"""What a loader has learned and counted over its epochs, in the process that runs its loop."""

import contextlib
import functools
import logging
import os
from typing import Any

from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dropin import insides
from h5prefetch.dropin.fetcher import Setup
from h5prefetch.dropin.knowledge import Knowledge
from h5prefetch.dropin.ledger import Ledger
from h5prefetch.errors import Error
from h5prefetch.user.progress import warn
from h5prefetch.wire import addresses, protocol
from h5prefetch.wire.connection import AbsentError, Connection

_TELLING_BATCHES = 4
"""After so many in which nothing was worth prefetching, the sampler is no longer looked at."""
_TRACED_SAMPLES = 2048

_anchors: dict[int, Connection] = {}
"""By process."""


class Record:
    def __init__(self, foresight: bool) -> None:
        self.foresight, self.ledger = foresight, Ledger()
        self.traces: list[tuple[int | None, list[Any]]] | None = None
        """If it is a list: the first samples' indices, each with its reads."""
        self.samples = self.highest_index = self.workers = self.batch_size = 0
        self.aside = ""
        self._knowledge = Knowledge()
        self._endpoint: Endpoint | None = None
        self._anchored = False
        self._warned: set[str] = set()

    @property
    def looks_ahead(self) -> bool:
        counts = self.ledger.counts
        return bool(counts["batches"] < _TELLING_BATCHES or counts["predictable"])

    def setup(self, collate: Any) -> Setup:
        if fault := insides.hook_h5py():
            self.step_aside(fault)
        if self._endpoint is None:
            try:
                self._endpoint = Endpoint.find(None)
            except Error as error:
                self.step_aside(str(error))
        traced = 0 if self.traces is None else max(0, _TRACED_SAMPLES - len(self.traces)) or -1
        return Setup(collate, self._endpoint, self._knowledge, self.foresight, traced)

    def add(self, ledger: Ledger) -> None:
        self.ledger.add(ledger)
        if "daemon" in ledger.counts:
            self._anchor()
        for kind, value in ledger.notes:
            if kind == "news":
                self._knowledge.hear(value[1])
            elif kind == "log":
                _log_once(*value)
            elif kind == "warning":
                self._warn_once(kind, f"h5prefetch.DataLoader cannot help yet: {value}")
            elif kind == "fault":
                self._anchored = False
                self.step_aside(value)
            elif self.traces is not None:
                self.traces += value[0]
                self.samples, self.batch_size = self.samples + value[1], self.batch_size or value[1]
                self.highest_index = max(self.highest_index, value[2])

    def step_aside(self, why: str) -> None:
        self.aside = why
        self._warn_once(
            "fault", f"h5prefetch.DataLoader is reading through plain h5py, since {why}"
        )

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(text)

    def _anchor(self) -> None:
        """What only workers know would end with each epoch: a private daemon, and its copies."""
        if self._anchored or (endpoint := self._endpoint) is None:
            return
        for launched in (True, False):
            with contextlib.suppress(AbsentError, Error):
                private = addresses.private_socket(endpoint.process_job, launched=launched)
                connection = Connection(endpoint.path or private)
                connection.request(protocol.CopyStretches([], None), protocol.Copied, None, 30)
                if before := _anchors.get(os.getpid()):
                    before.close()
                _anchors[os.getpid()], self._anchored = connection, True
                return


@functools.cache
def _log_once(level: int, text: str) -> None:
    logging.getLogger("h5prefetch").log(level, "%s", text)
