"""What became of the reads, counted wherever batches are made and added up beside the loop."""

import enum
from collections import Counter
from typing import Any, Self

Member = tuple[bytes, bytes]
"""A file's real path, and a dataset's path in it."""
Family = tuple[Any, ...]
"""Names datasets that are alike enough to be the parts of one field."""


class Why(enum.StrEnum):
    """Why a read was not served, or was served and not foreseen."""

    CHEAP = "h5py is as fast"
    UNCHUNKED = "contiguous or virtual data, which h5py reads as fast"
    WRITABLE = "the file is open for writing"
    CHANGED = "the file has changed since it was opened"
    DRIVER = "the file is not a plain local one"
    TYPE = "its type, filter or conversion is left to h5py"
    INDEX = "its index is left to h5py"
    LARGE = "it is larger than 256 MiB"
    SCATTERED = "too many unrelated datasets are read"
    REFUSED = "the daemon refused it"
    NO_DAEMON = "there is no daemon"

    OFF = "foresight is off"
    UNORDERED = "in_order=False leaves open which worker gets a batch"
    NO_ORDER = "the sampler was not drawn ahead"
    MISSED = "the probe made another read"
    UNPREDICTABLE = "reads depend on chance or on the values read"
    PROBE_FAILED = "the probe ended early"
    PROBE_COSTLY = "probing would cost more than it saves"
    UNSEALED = "this system cannot seal a probe"


class UnservedError(Exception):
    """The read stays with h5py."""

    def __init__(self, why: str) -> None:
        self.why = why


class Ledger:
    """Counts that are sent on with each batch, and what later epochs can learn from this one."""

    def __init__(self) -> None:
        self.foreseen = self.opens = self.remembered_opens = 0
        self.wanted = False
        """Whether any read was worth foreseeing."""
        self.not_foreseen: Counter[str] = Counter()
        self.not_served: Counter[str] = Counter()
        self.hopeless: str | None = None
        """Why no further probe is worth starting."""
        self.families: dict[Family, list[Member]] = {}
        """Those that have proved large, with the members that showed it."""
        self.fault = ""
        """What has become of the daemon."""
        self.log: list[tuple[int, str]] = []

    @property
    def served(self) -> int:
        return self.foreseen + self.not_foreseen.total()

    def add(self, other: Self) -> None:
        self.foreseen += other.foreseen
        self.opens += other.opens
        self.remembered_opens += other.remembered_opens
        self.not_foreseen.update(other.not_foreseen)
        self.not_served.update(other.not_served)
        self.hopeless = self.hopeless or other.hopeless
        self.wanted |= other.wanted
        self.families |= other.families

    def take(self) -> "Ledger":
        """Move everything into a new ledger."""
        taken = Ledger()
        taken.__dict__, self.__dict__ = self.__dict__, taken.__dict__
        return taken

    def figures(self) -> dict[str, Any]:
        reads = self.served + self.not_served.total()
        return {
            "reads": reads,
            "served": self.served / max(1, reads),
            "foreseen": self.foreseen / max(1, reads),
            "not_served": {str(why): n for why, n in self.not_served.most_common()},
            "not_foreseen": {str(why): n for why, n in self.not_foreseen.most_common()},
            "opens": self.opens,
            "remembered_opens": self.remembered_opens,
        }

    def summary(self) -> list[str]:
        figures = self.figures()
        if not (reads := figures["reads"]):
            return ["no DataLoader read through h5py"]
        shares = "{reads:,} reads, {served:.0%} served by the daemon, {foreseen:.0%} foreseen"
        lines = [shares.format_map(figures)]
        for title, key in (("left to h5py", "not_served"), ("not foreseen", "not_foreseen")):
            commonest = list(figures[key].items())[:2]
            lines += [f"{n:,} ({n / reads:.0%}) {title}: {why}" for why, n in commonest]
        if self.opens:
            lines.append(f"{self.remembered_opens:,} of {self.opens:,} opens were remembered")
        return lines
