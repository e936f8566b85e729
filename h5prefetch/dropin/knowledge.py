"""What the fetches have learned. Workers end with their epoch, so the loop's process keeps it.

Each thing learned is also *news*, which goes there with the next batch and on to the other workers.
"""

import pickle
from collections import defaultdict
from typing import Any

from h5prefetch.dropin.rules import Rule, Step
from h5prefetch.dropin.sources import FileKey, Read

_MOST_BYTES = 96 << 20
"""Of what is known of files. Nothing is replaced, which a shuffle over more would only pay for."""
_ENTRY_BYTES = 500


class _Files(dict[FileKey, dict[Any, Any]]):
    nbytes = 0


_shared = [_Files()]
"""For all of a process's loaders, since some programs make a new one for each epoch."""


class Knowledge:
    def __init__(self) -> None:
        if _shared[0].nbytes > _MOST_BYTES:
            _shared[0] = _Files()
        self.files = _shared[0]
        """By a file's version: what lies at each path, and the answers to other questions."""
        self.loader: dict[Any, Any] = {}
        self.rules: defaultdict[Step, Rule] = defaultdict(Rule)
        self._news: list[tuple[Any, ...]] | None = None

    @property
    def is_full(self) -> bool:
        return self.files.nbytes > _MOST_BYTES

    def of_file(self, key: FileKey) -> dict[Any, Any]:
        if (known := self.files.get(key)) is None:
            known = {}
            if not self.is_full:
                self.files[key] = known
                self.files.nbytes += _ENTRY_BYTES
        return known

    def learn(self, file: FileKey | None, key: Any, value: Any, nbytes: float = 0) -> None:
        if file is None:
            self.loader[key] = value
        elif key in (known := self.of_file(file)) or self.is_full:
            return
        else:
            known[key] = value
            self.files.nbytes += _ENTRY_BYTES + int(nbytes)
        if self._news is not None:
            self._news.append(("learn", file, key, value, nbytes))

    def correct(self, step: Step, index: int, read: Read) -> None:
        """A rule has failed to predict this read."""
        if self.rules[step].correct(index, read) and self._news is not None:
            self._news.append(("correct", step, index, read))

    def take_news(self) -> bytes:
        """Nothing counts as news before the first call."""
        news, self._news = self._news, []
        return pickle.dumps(news) if news else b""

    def hear(self, news: bytes) -> None:
        own, self._news = self._news, None
        for method, *arguments in pickle.loads(news):
            getattr(self, method)(*arguments)
        self._news = own
