"""Where a loop's time goes on this side. To the daemon, all of it looks like the trainer's."""

import time
from dataclasses import dataclass
from typing import Any

from h5prefetch.model.status import NOTICEABLE_WAIT, REMEDIES


@dataclass(slots=True)
class Timing:
    """Seconds for which loops have stood still, by cause."""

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

    def figures(self, daemons_bottleneck: str) -> dict[str, Any]:
        """For `Loader.stats`."""
        own = {"transform": self.transform, "sampler": self.sampler, "boxes": self.boxes}
        longest = max(own, key=own.__getitem__)
        rival = 0.0 if daemons_bottleneck == "trainer" else self.daemon
        blamed = own[longest] > max(rival, NOTICEABLE_WAIT * self._total())
        bottleneck = longest if blamed else daemons_bottleneck
        seconds = {f"{name}_seconds": value for name, value in own.items()}
        return seconds | {"bottleneck": bottleneck, "remedy": REMEDIES[bottleneck]}

    def _total(self) -> float:
        return self._in_loops + (0.0 if self._began is None else time.perf_counter() - self._began)
