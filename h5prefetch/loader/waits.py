"""What a loop waits for: told while a wait lasts, and added up for `Loader.stats`."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from h5prefetch.model.status import NOTICEABLE_WAIT, REMEDIES, OwnCode


@dataclass(slots=True)
class Timing:
    """Seconds for which loops have stood still, by cause, which the daemon cannot see."""

    transform: float = 0.0
    sampler: float = 0.0
    boxes: float = 0.0
    daemon: float = 0.0
    _in_loops: float = 0.0
    _began: float | None = None

    def start(self) -> None:
        self.stop()
        self._began = time.perf_counter()

    def stop(self) -> None:
        self._in_loops, self._began = self._total(), None

    @contextlib.contextmanager
    def waiting(self, counts: bool) -> Iterator[None]:
        """The time inside is the daemon's, but for what the user's own code takes of it."""
        began = time.perf_counter() - self.sampler - self.boxes
        try:
            yield
        finally:
            if counts:
                self.daemon += time.perf_counter() - self.sampler - self.boxes - began

    def culprit(self) -> OwnCode | None:
        """The user's own code, if the loop waits for that noticeably, and more than for data."""
        own = self._own()
        longest = max(own, key=own.__getitem__)
        return longest if own[longest] > max(self.daemon, NOTICEABLE_WAIT * self._total()) else None

    def figures(self) -> dict[str, Any]:
        """For `Loader.stats`, over what the daemon says."""
        seconds = {f"{name}_seconds": value for name, value in self._own().items()}
        culprit = self.culprit()
        return seconds | ({"bottleneck": culprit, "remedy": REMEDIES[culprit]} if culprit else {})

    def _own(self) -> dict[OwnCode, float]:
        return {"transform": self.transform, "sampler": self.sampler, "boxes": self.boxes}

    def _total(self) -> float:
        return self._in_loops + (0.0 if self._began is None else time.perf_counter() - self._began)
