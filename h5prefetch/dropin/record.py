"""What a loader has learned and counted over its epochs, in the process that runs its loop."""

import functools
import logging
import os
import sys
from typing import Any

from h5prefetch.client.endpoint import Endpoint
from h5prefetch.dropin import versions
from h5prefetch.dropin.fetcher import Setup
from h5prefetch.dropin.ledger import Ledger, Why
from h5prefetch.errors import Error
from h5prefetch.model.warning import warn
from h5prefetch.wire import addresses
from h5prefetch.wire.connection import AbsentError, Connection

_TELLING_BATCHES = 4
"""After so many in which the daemon could have served nothing, it is not expected to."""

total = Ledger()
"""Of all the loaders in this process."""
_anchors: dict[int, Connection] = {}
"""By process."""


class Record:
    def __init__(self, foresight: bool) -> None:
        self.foresight, self.ledger = foresight, Ledger()
        self._endpoint: Endpoint | None = None
        self._batches = 0
        self._warned = False

    @property
    def no_foresight(self) -> str:
        """Why there is none. Empty if there may be."""
        return (self.ledger.hopeless or "") if self.foresight else Why.OFF

    @property
    def may_gain(self) -> bool:
        """Whether it is worth a fork to draw the sampler ahead."""
        return self._batches < _TELLING_BATCHES or bool(self.ledger.wanted)

    def setup(self, collate: Any) -> Setup:
        if "h5py" in sys.modules and (fault := versions.fault("h5py")):
            self.step_aside(fault)
        if self._endpoint is None:
            try:
                self._endpoint = Endpoint.find(None)
            except Error as error:
                self.step_aside(str(error))
        return Setup(collate, self._endpoint, dict(self.ledger.families))

    def add(self, ledger: Ledger) -> None:
        self._batches += 1
        self.ledger.add(ledger)
        total.add(ledger)
        for level, text in ledger.log:
            _log_once(level, text)
        if ledger.fault:
            _anchors.pop(os.getpid(), None)
            self.step_aside(ledger.fault)
        elif os.getpid() not in _anchors and ledger.served:
            self._anchor()

    def step_aside(self, why: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"h5prefetch.DataLoader is reading through plain h5py, since {why}")

    def _anchor(self) -> None:
        """A private daemon that only workers know would end with each epoch, and its cache too."""
        if self._endpoint is None or self._endpoint.path is not None:
            return
        for launched in (True, False):
            try:
                path = addresses.private_socket(self._endpoint.process_job, launched=launched)
                _anchors[os.getpid()] = Connection(path)
            except (AbsentError, Error):
                continue
            return


@functools.cache
def _log_once(level: int, text: str) -> None:
    logging.getLogger("h5prefetch").log(level, "%s", text)
