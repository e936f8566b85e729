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
from h5prefetch.system import libc
from h5prefetch.wire import addresses

_POLL_SECONDS = 0.5
_TEXT_BYTES = 256
_CREATE, _DELETE = 0x100, 0x200


class Claim:
    """On an equal share of `resource`, which is any text that all its claimants spell alike."""

    def __init__(self, resource: str) -> None:
        digest = hashlib.blake2b(os.fsencode(resource), digest_size=8).hexdigest()
        self._prefix, self._path = f"claim-{digest}-", ""
        self._lock: int | None = None
        self._text = b""
        self.others()

    def say(self, text: bytes) -> None:
        """What the others are to see of this claim."""
        self._text = text
        if self._lock is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._lock, text.ljust(_TEXT_BYTES, b"\0"), 0)

    def others(self) -> list[bytes]:
        """What each of the live ones has said. Dead ones' files are removed."""
        folder, texts = addresses.private_directory(), []
        # A service in a container may have no /tmp to write to, and then has no neighbours there.
        with contextlib.suppress(OSError, AccessError):
            while not os.path.exists(addresses.lock_file(self._path)) or self._lock is None:
                self.close()  # A cleaner of /tmp has removed it.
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

    def close(self) -> None:
        if self._lock is not None:
            addresses.remove_lock(self._path, self._lock)
            self._lock = None


class Shares:
    """One daemon's claims on equal shares, counted on the event loop.

    A daemon that has each thing to itself sleeps until a file in the folder comes or goes.
    """

    def __init__(self) -> None:
        self._loop, self._inotify = asyncio.get_running_loop(), libc.Inotify()
        self._claims: dict[str, tuple[Claim, Callable[[int], None]]] = {}
        self._counts: dict[str, int] = {}
        self._timer: asyncio.TimerHandle | None = None

    def take(self, name: str, resource: str, changed: Callable[[int], None]) -> None:
        """`changed` hears how many live daemons claim the resource, now and when that changes."""
        self._claims[name] = Claim(resource), changed
        self._count()

    def drop(self, name: str) -> None:
        if name in self._claims:
            self._claims.pop(name)[0].close()
            del self._counts[name]

    def close(self) -> None:
        self._stop_waiting()
        for name in list(self._claims):
            self.drop(name)

    def _count(self) -> None:
        self._stop_waiting()
        self._inotify.events()
        watch = self._inotify.watch(os.fsencode(addresses.private_directory()), _CREATE | _DELETE)
        for name, (claim, changed) in self._claims.items():
            if (count := 1 + len(claim.others())) != self._counts.get(name):
                self._counts[name] = count
                changed(count)
        if self._claims and (watch < 0 or max(self._counts.values()) > 1):
            self._count_soon()  # A daemon that is killed removes no file.
        elif self._claims:
            self._loop.add_reader(self._inotify.descriptor, self._count_soon)

    def _count_soon(self) -> None:
        self._stop_waiting()
        self._timer = self._loop.call_later(_POLL_SECONDS, self._count)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._inotify.descriptor >= 0:
            self._loop.remove_reader(self._inotify.descriptor)


def _text(path: str) -> bytes:
    with contextlib.suppress(FileNotFoundError), open(addresses.lock_file(path), "rb") as file:
        return file.read().rstrip(b"\0")
    return b""
