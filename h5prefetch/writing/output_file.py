"""An HDF5 file that this process's writers share, and that changes on disk only by commits."""

import contextlib
import errno
import fcntl
import io
import os
import stat
import threading
from collections.abc import Iterator
from typing import Any

import h5py

from h5prefetch.errors import (
    AccessError,
    DamagedError,
    Error,
    ExistsError,
    MissingFileError,
    UsageError,
    WriteError,
)
from h5prefetch.storage import writers
from h5prefetch.system import in_use
from h5prefetch.writing.disk import Disk, write_all
from h5prefetch.writing.draft import Draft

# GPUDirect Storage wants large datasets to start on a page.
_OPTIONS = {"alignment_threshold": 4 << 20, "alignment_interval": 4096, "rdcc_nbytes": 0}
_MOST_LINKS = 16
_KEPT = "The file keeps what it had at the last flush"

_open: dict[tuple[int, int, int], "OutputFile"] = {}
_open_lock = threading.Lock()


class OutputFile:
    """One file, open for as long as any writer has claimed a dataset in it."""

    def __init__(self, name: str, fd: int, key: tuple[int, int, int]) -> None:
        self.name = name
        self.fd = fd
        self._key, self.inode = key, key[1:]
        self._lock = threading.RLock()
        self._claims: set[str] = set()
        self._groups: list[str] = []
        """Those that writers of dicts have named. They claim only the datasets of their keys."""
        self._marks: dict[str, int] = {}
        """The addresses of the datasets that have rows still to come."""
        self._disk = Disk(name, fd)
        self._draft = Draft(self._disk)
        self._h5: Any = None
        self._prepared = self._edited = False
        self._datasets: dict[str, Any] = {}
        self._failure: WriteError | None = None

    @classmethod
    def claim(cls, name: str, path: str, overwrite: bool) -> tuple["OutputFile", str]:
        """The file, and `path` without soft links, which is the caller's until `release`."""
        with _open_lock:
            file = cls._find(name)
            try:
                return file, file._claim(path, overwrite)
            finally:
                file._close_if_unclaimed()

    def claim_keys(self, group: str, keys: list[str], overwrite: bool) -> list[str]:
        """Make the caller's path a group, and claim a dataset in it for each key, or for none."""
        with _open_lock, self._lock:
            root, others = self._root(), self._claims - {group}
            paths = [f"{group}/{key}" for key in keys]
            if _is_group(root, group):
                paths = [_resolved(root, path, self.name) for path in paths]
                for path in paths:
                    self._check_unclaimed(path, others)
                    _check_replaceable(root, path, overwrite, self.name)
                    others.add(path)
            if group in self._claims:
                self._groups.append(group)
            self._claims = others | set(paths)
            return paths

    def check_no_group(self, path: str) -> None:
        with _open_lock:
            if path not in self._claims:
                raise _not_a_dataset(path, self.name)

    def remove_dataset(self, path: str) -> None:
        """For use within `transaction` only, as are the next two."""
        root = self._opened()
        if not _is_group(root, path) and root.get(path, getlink=True) is not None:
            del root[path]

    def replace(self, path: str, **options: Any) -> Any:
        self.remove_dataset(path)
        dataset = self._opened().create_dataset(path, **options)
        if len(dataset):  # Marked before the commit shows it.
            self.unmark(path)
            self._marks[path] = h5py.h5o.get_info(dataset.id).addr
            for at in writers.process_mark(os.getpid()), self._marks[path]:
                writers.set_mark(self.fd, at, True)
        return dataset

    def reserve(self, offset: int, nbytes: int) -> None:
        self._draft.reserve(offset, nbytes)

    def unmark(self, path: str) -> None:
        """Let other processes read a dataset of a given length."""
        with self._lock:
            if path in self._marks:
                writers.set_mark(self.fd, self._marks.pop(path), False)
                if not self._marks:
                    writers.set_mark(self.fd, writers.process_mark(os.getpid()), False)

    def release(self, path: str) -> None:
        self.unmark(path)
        with _open_lock:
            (self._claims if path in self._claims else self._groups).remove(path)
            self._close_if_unclaimed()

    def check_unread(self) -> None:
        if in_use.is_read(self.inode):
            raise _being_read(self.name)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """HDF5, for this thread alone. A failure undoes everything since the commit."""
        with self._lock, self._guarded():
            self._draft.check()
            self._edited = True
            yield
            self._draft.check()
            if self._draft.crowded:
                self._commit()

    def dataset(self, path: str) -> Any:
        """For use within `editing` only."""
        if path not in self._datasets:
            self._datasets[path] = self._opened()[path]
        return self._datasets[path]

    def commit(self) -> None:
        with self._lock, self._guarded():
            self._commit()

    def sync(self) -> None:
        """Make all that has been committed, or written by offset, outlast a power cut."""
        with self._lock:  # So that no commit is half done without its barriers.
            self._disk.at_stake = True
        try:
            self._disk.sync()
        except OSError as error:
            raise self.failed(error, "Rows since the last sync may be lost") from error

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """A change that is committed whole, or else undone at no loss to other writers."""
        with self._lock:
            self.commit()
            marked = set(self._marks)
            try:
                self._draft.check()
                self._edited = True
                yield
                self._commit()
            except BaseException:
                self._discard()
                for path in self._marks.keys() - marked:
                    self.unmark(path)
                raise

    def failed(self, error: Exception, outcome: str = _KEPT) -> WriteError:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or write elsewhere. " if full else ""
        outcome = writers.journal_remedy(self.name) if self._disk.unfinished else outcome
        result = WriteError(f"could not write {self.name}: {error}. {remedy}{outcome}")
        result.errno = getattr(error, "errno", None)
        return result

    @classmethod
    def _find(cls, name: str) -> "OutputFile":
        fd = _open_descriptor(name)
        status = os.fstat(fd)
        key = os.getpid(), status.st_dev, status.st_ino
        if not stat.S_ISREG(status.st_mode):
            os.close(fd)
            raise WriteError(f"cannot write {name}: it is a pipe or a device. Name a file")
        if in_use.is_read(key[1:]):
            os.close(fd)
            raise _being_read(name)
        if key in _open:
            os.close(fd)
        else:
            _lock_out_writers(name, fd)
            _open[key] = cls(name, fd, key)
        return _open[key]

    def _claim(self, path: str, overwrite: bool) -> str:
        with self._lock:
            root = self._root()
            path = _resolved(root, path, self.name)
            if _is_group(root, path):
                self._groups.append(path)
                return path
            self._check_unclaimed(path, self._claims)
            _check_replaceable(root, path, overwrite, self.name)
            self._claims.add(path)
            return path

    def _check_unclaimed(self, path: str, claims: set[str]) -> None:
        for other in claims:
            if is_within(other, path) or is_within(path, other):
                raise ExistsError(f"another Writer has {other!r} of {self.name}. Close it")

    def _root(self) -> Any:
        if self._failure is not None:
            raise self._failure
        if not self._prepared:
            with self._guarded():
                self._prepare()
        try:
            return self._opened()
        except OSError as error:
            raise DamagedError(f"{self.name} is not a sound HDF5 file: {error}") from error

    def _prepare(self) -> None:
        """Make the file sound HDF5, if it is new or in the middle of a commit."""
        self._disk.recover()
        if not self._disk.size():
            h5py.File(empty := io.BytesIO(), "w").close()
            try:
                write_all(self.fd, empty.getvalue(), 0)  # At once: no Writer takes half a file.
            except OSError:
                os.ftruncate(self.fd, 0)
                raise
        self._draft, self._prepared = Draft(self._disk), True

    def _opened(self) -> Any:
        if self._h5 is None:
            self._h5 = h5py.File(self._draft, "r+", **_OPTIONS)
        return self._h5

    def _commit(self) -> None:
        # A flush would leave a file of the newest format marked as open, and so unreadable.
        if self._edited:
            self._draft.check()
            self._close_h5()
            try:
                self._draft.commit()
            except OSError as error:
                if self._disk.unfinished:
                    self._failure = self.failed(error)
                raise
            self._draft = Draft(self._disk)

    def _discard(self) -> None:
        # With an error set, what HDF5 writes as it closes goes nowhere.
        self._draft.error = OSError("an earlier change could not be undone")
        with contextlib.suppress(OSError, RuntimeError):
            self._close_h5()
        with contextlib.suppress(OSError):
            self._draft.discard()
            self._draft = Draft(self._disk)

    def _close_h5(self) -> None:
        h5, self._h5, self._datasets, self._edited = self._h5, None, {}, False
        if h5 is not None:
            h5.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        # Other writers lose their uncommitted rows too, so each must hear of the failure.
        if self._failure is not None:
            raise self._failure
        try:
            yield
        except Exception as error:
            self._failure = error if isinstance(error, WriteError) else self.failed(error)
            self._discard()
            raise self._failure from (None if error is self._failure else error)

    def _close_if_unclaimed(self) -> None:
        if self._claims or self._groups:
            return
        del _open[self._key]
        self._discard()
        # Closing alone would leave the lock with any child that was forked meanwhile.
        with contextlib.suppress(OSError):
            fcntl.flock(self.fd, fcntl.LOCK_UN)
        try:
            os.close(self.fd)
        except OSError as error:  # NFS reports a full disk this late.
            raise self.failed(error) from error


def is_within(path: str, group: str) -> bool:
    return f"{path}/".startswith(f"{group}/")


def _being_read(name: str) -> WriteError:
    return WriteError(
        f"cannot write {name}: a Loader is in a loop over it, which any change to the file would "
        "end. Write to another file, or first finish the loop or close the loader"
    )


def _open_descriptor(name: str) -> int:
    try:
        return os.open(name, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        kinds: dict[int | None, type[Error]] = {
            errno.ENOENT: MissingFileError,
            errno.EACCES: AccessError,
            errno.EPERM: AccessError,
        }
        hint = " Create its folder first" if error.errno == errno.ENOENT else ""
        kind = kinds.get(error.errno, WriteError)
        raise kind(f"cannot write {name}: {error.strerror}.{hint}") from error


def _lock_out_writers(name: str, fd: int) -> None:
    """Take HDF5's own kind of lock, then share it: what is on disk is always fit to read."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise WriteError(
            f"cannot write {name}: it is open in h5py or in another process. Close it there, or "
            "give each process a file of its own"
        ) from None
    except OSError:
        pass  # Some cluster file systems have no locks.


def _resolved(root: Any, path: str, name: str) -> str:
    """The root group is the empty path."""
    if not _steps(path):
        return ""
    *left, leaf = _steps(path)
    group, links = "", 0
    while left:
        step = f"{group}/{left.pop(0)}"
        link = root.get(step, getlink=True)
        if isinstance(link, h5py.SoftLink) and links < _MOST_LINKS:
            group = "" if link.path.startswith("/") else group
            left, links = _steps(link.path) + left, links + 1
        elif link is None:
            return "/".join([step, *left, leaf])
        elif isinstance(link, h5py.HardLink) and isinstance(root[step], h5py.Group):
            group = step
        else:
            raise UsageError(f"cannot write {path!r}: {step!r} is not a group within {name}")
    return f"{group}/{leaf}"


def _steps(path: str) -> list[str]:
    return [step for step in path.split("/") if step not in ("", ".")]


def _is_group(root: Any, path: str) -> bool:
    link = root.get(path, getlink=True) if path else None
    return not path or (isinstance(link, h5py.HardLink) and isinstance(root[path], h5py.Group))


def _not_a_dataset(path: str, name: str) -> ExistsError:
    return ExistsError(
        f"{path or '/'!r} of {name} is not a dataset, and is never replaced. Name a dataset in it, "
        "or write dicts"
    )


def _check_replaceable(root: Any, path: str, overwrite: bool, name: str) -> None:
    link = root.get(path, getlink=True)
    if isinstance(link, h5py.HardLink) and not isinstance(root[path], h5py.Dataset):
        raise _not_a_dataset(path, name)
    if link is not None and not overwrite:
        raise ExistsError(f"{name} already has {path!r}. Pass overwrite=True to replace it")
