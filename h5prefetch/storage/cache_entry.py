"""What the disk cache has of one version of some data: an entry, which is a few segments.

In a named folder an entry is a folder of its own, which any number of daemons on any number of
nodes fill together. They take no lock. A segment has one writer, gets its name by `rename` once it
is complete, and never changes after that. The names say all that a survey needs, so that a look at
an entry is one listing:

    DAEMON.ROOM.user              this daemon has the entry open, and lets it grow to ROOM bytes
    DAEMON.NUMBER.part            a segment that is being written
    DAEMON.NUMBER.SIZE.segment    a published one
    LOT.ATTEMPT.taken             somebody is decoding these bands (`cache_lots.py`)
"""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from h5prefetch.model.arrays import Array
from h5prefetch.storage.cache_segment import Label, Segment, seed_of
from h5prefetch.system import machine

LOCAL_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay"}
TOUCH_SECONDS = 60
_IDLE_SECONDS = 10 * TOUCH_SECONDS
"""An entry that nobody has touched for so long has only dead users."""
_ENTRY = re.compile(r"([0-9a-f]{32})(?:\.([0-9a-f]{32})\.([1-9]\d{0,5}))?\.h5prefetch")
"""With a name alone, it is a file of another release."""
_USER = re.compile(r"([0-9a-f]{16})-(\d{1,9})\.(\d{1,19})\.user")
_SEGMENT = re.compile(r"[0-9a-f]{16}-\d+\.[0-9a-f]+\.(\d{1,18})\.segment")


class Key(NamedTuple):
    name: bytes
    """A digest of 16 bytes that all versions of the data share, so that one replaces another."""
    version: bytes
    """One of all that its bytes depend on."""
    slices: int = 1
    """Into how many its rows are cut."""

    @property
    def seed(self) -> int:
        return seed_of(self.version) + self.slices

    def path(self, folder: str) -> str:
        return os.path.join(
            folder, f"{self.name.hex()}.{self.version.hex()}.{self.slices}.h5prefetch"
        )


class DiskEntry:
    """In temporary files, which go with the daemon however it ends. Its methods block."""

    def __init__(self, key: Key, about: str, folder: str, may_write: Callable[[], bool]) -> None:
        self.key, self.about, self._folder, self._may_write = key, about, folder, may_write
        self.room = self.users = 0
        self.drafts: list[Segment] = []
        """The segments that only this daemon can read."""
        self.contents: Any = None
        """Whatever its user needs to find things in it."""
        self.writable = True
        self.is_divided = False
        """Whether nodes are now dividing the work of filling it."""

    @property
    def stored(self) -> int:
        return sum(segment.size for segment in self.drafts.copy())

    def written(self) -> int:
        """Less what drafts have room for and do not hold yet."""
        sizes = (
            (each.size, os.fstat(each.descriptor).st_blocks * 512) for each in self.drafts.copy()
        )
        return self.stored - sum(max(0, size - taken) for size, taken in sizes)

    def draft(self) -> Segment:
        segment = self._create()
        segment.may_write = self._may_write
        self.drafts.append(segment)
        return segment

    def drop(self, segment: Segment) -> None:
        with contextlib.suppress(ValueError):
            self.drafts.remove(segment)
        segment.truncate(0)

    def reserve(self, room: int) -> None:
        self.room = room

    def shrink(self) -> None:
        """Down to its room."""
        while (excess := self.stored - self.room) > 0 and self.drafts:
            if (last := self.drafts[-1]).size > excess and last.path is None:
                last.truncate(last.size - excess)
            else:
                self.drop(last)

    def close(self) -> None:
        self.contents = None
        for segment in self.drafts.copy():
            self.drop(segment)

    def _create(self) -> Segment:
        with tempfile.TemporaryFile(dir=self._folder, prefix="h5prefetch-") as file:
            return Segment(os.dup(file.fileno()), None)


class NamedEntry(DiskEntry):
    def __init__(self, key: Key, about: str, folder: str, may_write: Callable[[], bool]) -> None:
        super().__init__(key, about, folder, may_write)
        self.path, self.is_local = key.path(folder), is_local(folder)
        self.names: list[str] = []
        """Its files, at the last look."""
        self.published: dict[str, Segment] = {}
        """Those that are open."""
        self._user = ""

    @property
    def stored(self) -> int:
        return super().stored + sum(_segment_sizes(self.names).values())

    @property
    def has_other_users(self) -> bool:
        return any(name != self._user and _is_live_user(name) for name in self.names)

    def reserve(self, room: int) -> None:
        self.room, earlier, self._user = room, self._user, f"{_daemon()}.{room}.user"
        try:
            self._make()
            os.close(self.create(self._user, 0))
        except OSError:
            if not _is_own(os.lstat(self.path), stat.S_ISDIR):
                raise
            self.writable = False
        if earlier not in ("", self._user):
            self.remove(earlier)
        self.list()

    def touch(self) -> None:
        """At least every `TOUCH_SECONDS`, to stay in use."""
        with contextlib.suppress(OSError):
            os.close(self.create(self._user, 0))
            os.utime(self.path)

    def list(self) -> None:
        try:
            self.names = os.listdir(self.path)
        except FileNotFoundError:
            self.names = []

    def open_new(self) -> None:
        """The segments of the last listing. One that cannot be opened is tried again next time."""
        for name, size in _segment_sizes(self.names).items():
            if name not in self.published:
                with contextlib.suppress(OSError):
                    self.published[name] = _open(self.path, name, size)

    def publish(self, draft: Segment, index: Array) -> None:
        assert draft.path is not None
        draft.seal(Label(self.about, index.tobytes()), self.key.seed)
        if not self.is_local:
            os.fsync(draft.descriptor)  # Else other nodes may see the name before the bytes.
        path = draft.path.removesuffix("part") + f"{draft.size}.segment"
        os.rename(draft.path, path)
        draft.path, name = path, os.path.basename(path)
        self.drafts.remove(draft)
        self.published[name], self.names = draft, [*self.names, name]

    def drop(self, segment: Segment) -> None:
        assert segment.path is not None
        with contextlib.suppress(ValueError):
            self.drafts.remove(segment)
        self.published.pop(name := os.path.basename(segment.path), None)
        self.remove(name)

    def shrink(self) -> None:
        """Every node picks the same segments. Their readers find them empty, and let go."""
        for name in sorted(_segment_sizes(self.names), reverse=True):
            if self.stored <= self.room or not self.writable:
                return
            with contextlib.suppress(OSError):
                descriptor = os.open(os.path.join(self.path, name), os.O_WRONLY | os.O_NOFOLLOW)
                with open(descriptor, "wb", 0) as file:
                    self.remove(name)
                    file.truncate(0)
            if segment := self.published.pop(name, None):
                segment.truncate(0)
        while self.stored > self.room and self.drafts:
            (draft := self.drafts[-1]).truncate(0)
            self.drop(draft)

    def close(self) -> None:
        super().close()
        self.published.clear()
        self.remove(self._user)
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def create(self, name: str, flags: int = os.O_EXCL) -> int:
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            return os.open(os.path.join(self.path, name), flags, 0o600)
        except FileNotFoundError:
            self._make()  # It was evicted or cleared.
            return os.open(os.path.join(self.path, name), flags, 0o600)

    def remove(self, name: str) -> None:
        self.names = [each for each in self.names if each != name]
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.path, name))

    def _create(self) -> Segment:
        name = f"{_daemon()}.{os.urandom(6).hex()}.part"
        return Segment(self.create(name), os.path.join(self.path, name))

    def _make(self) -> None:
        make_folder(self._folder)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        if not _is_own(os.lstat(self.path), stat.S_ISDIR):
            raise PermissionError(f"{self.path} is not this user's own")


class Kept(NamedTuple):
    """An entry of a named folder, as a survey found it."""

    path: str
    key: Key | None
    """None for a file of another release."""
    stored: int
    reserved: int
    """What its users let it grow to. It is 0 if there are none."""
    last_used: float
    segments: dict[str, int]

    @property
    def label(self) -> Label | None:
        """Of any sound segment."""
        for name, size in self.segments.items():
            with contextlib.suppress(OSError):
                assert self.key is not None
                return _open(self.path, name, size).label(self.key.seed)
        return None

    def remove(self) -> bool:
        with contextlib.suppress(OSError):
            shutil.rmtree(self.path) if self.key else os.unlink(self.path)
        return not os.path.lexists(self.path)


def survey(folder: str) -> list[Kept]:
    """This user's entries, least recently used first. What dead daemons have left is removed."""
    found, now = [], time.time()
    with contextlib.suppress(OSError):
        os.utime(folder)
        now = os.stat(folder).st_mtime  # By the file system's clock.
    with contextlib.suppress(OSError):
        for match in filter(None, map(_ENTRY.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError):
                facts = os.lstat(path := os.path.join(folder, match[0]))
                if match[2] and _is_own(facts, stat.S_ISDIR):
                    key = Key(bytes.fromhex(match[1]), bytes.fromhex(match[2]), int(match[3]))
                    found.append(_sweep(path, key, facts.st_mtime, now))
                elif not match[2] and _is_own(facts, stat.S_ISREG):
                    size = min(facts.st_size, 512 * facts.st_blocks)
                    found.append(Kept(path, None, size, 0, facts.st_mtime, {}))
    return sorted(found, key=lambda kept: kept.last_used)


def make_folder(path: str) -> None:
    os.makedirs(path, 0o700, exist_ok=True)


def is_local(path: str) -> bool:
    return machine.file_system(path) in {*LOCAL_DISKS, "tmpfs"}


def _sweep(path: str, key: Key, last_used: float, now: float) -> Kept:
    names, idle = os.listdir(path), abs(now - last_used) > _IDLE_SECONDS
    users = [name for name in names if _USER.fullmatch(name)]
    live = [name for name in users if not idle and _is_live_user(name)]
    dead = {name.partition(".")[0] for name in users if name not in live}
    sizes = _segment_sizes(names)
    for name in itertools.filterfalse(sizes.__contains__, names):
        if name.partition(".")[0] in dead or (not live and (idle or dead)):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(path, name))
    reserved = max((max(1, int(name.split(".")[1])) for name in live), default=0)
    return Kept(path, key, sum(sizes.values()), reserved, last_used, sizes)


def _segment_sizes(names: list[str]) -> dict[str, int]:
    return {match[0]: int(match[1]) for match in map(_SEGMENT.fullmatch, names) if match}


def _open(folder: str, name: str, size: int) -> Segment:
    path = os.path.join(folder, name)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    segment = Segment(descriptor, path, size, own=name.startswith(f"{_daemon()}."))
    # A checksum is no proof against another user, who could have made the file.
    if not _is_own(os.fstat(descriptor), stat.S_ISREG):
        raise PermissionError(f"{path} is not this user's own")
    return segment


def _is_own(facts: os.stat_result, is_kind: Callable[[int], bool]) -> bool:
    return is_kind(facts.st_mode) and facts.st_uid == os.geteuid() and not facts.st_mode & 0o22


def _is_live_user(name: str) -> bool:
    """Of another machine's daemons, only time tells."""
    match = _USER.fullmatch(name)
    return bool(match and (match[1] != _machine() or os.path.exists(f"/proc/{match[2]}")))


def _daemon() -> str:
    return f"{_machine()}-{os.getpid()}"


@functools.cache
def _machine() -> str:
    """The same for processes that see each other's numbers."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            text = (file.read() + os.readlink("/proc/self/ns/pid")).encode()
    except OSError:
        text = os.urandom(16)
    return hashlib.blake2b(text, digest_size=8).hexdigest()
