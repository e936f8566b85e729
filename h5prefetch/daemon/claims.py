"""How a user's daemons on one machine know of each other, so that their defaults do not add up.

A daemon that takes a default share of something holds a locked file named after it. The kernel
drops the lock with the process, so the count is right after `kill -9` too.
"""

import asyncio
import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable

from h5prefetch.errors import AccessError
from h5prefetch.wire import addresses

_POLL_SECONDS = 0.5
_TEXT_BYTES = 256


class Claim:
    """On an equal share of `resource`, which is any text that all its claimants spell alike."""

    def __init__(self, resource: str) -> None:
        digest = hashlib.blake2b(os.fsencode(resource), digest_size=8).hexdigest()
        self._prefix, self._path = f"claim-{digest}-", ""
        self._lock: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._text = b""
        self.others()

    def say(self, text: bytes) -> None:
        """What the others are to see of this claim."""
        self._text = text
        if self._lock is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._lock, text.ljust(_TEXT_BYTES, b"\0"), 0)

    def count(self) -> int:
        """The live daemons that claim it, this one included."""
        return 1 + len(self.others())

    def others(self) -> list[bytes]:
        """What each of the live ones has said. Dead ones' files are removed."""
        folder, texts = addresses.private_directory(), []
        # A service in a container may have no /tmp to write to, and then has no neighbours there.
        with contextlib.suppress(OSError, AccessError):
            while not os.path.exists(addresses.lock_file(self._path)) or self._lock is None:
                self._release()  # A cleaner of /tmp has removed it.
                addresses.make_private_directory()
                self._path = os.path.join(folder, self._prefix + secrets.token_hex(8))
                self._lock = addresses.take_lock(self._path)
                self.say(self._text)
            for name in os.listdir(folder):
                path = os.path.join(folder, name.removesuffix(addresses.lock_file("")))
                if name.startswith(self._prefix) and path != self._path:
                    if (lock := addresses.take_lock(path)) is None:
                        texts.append(_text(path))
                    else:
                        addresses.remove_lock(path, lock)
        return texts

    def watch(self, changed: Callable[[int], None], known: int = 1) -> None:
        """Call `changed` with the count whenever that changes from `known`, on the event loop."""
        count = self.count()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_POLL_SECONDS, self.watch, changed, count)
        if count != known:
            changed(count)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._release()

    def _release(self) -> None:
        if self._lock is not None:
            addresses.remove_lock(self._path, self._lock)
            self._lock = None


def _text(path: str) -> bytes:
    with contextlib.suppress(FileNotFoundError), open(addresses.lock_file(path), "rb") as file:
        return file.read().rstrip(b"\0")
    return b""
