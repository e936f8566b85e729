"""The one place where a name becomes a local file: within the roots, a user's rights and locks."""

import functools
import os
from collections.abc import Callable

from h5prefetch.errors import AccessError, DamagedError, Error, MissingFileError
from h5prefetch.hdf5.requests import Rules
from h5prefetch.hdf5.worker import formats
from h5prefetch.model.layout import Stamp
from h5prefetch.storage import local, writers
from h5prefetch.storage.rights import DeniedError, Rights


class Gate:
    """For one request, on one thread."""

    def __init__(self, rules: Rules, flush: Callable[[bytes], bool] | None = None) -> None:
        """`flush` does so for this process's writers of a file, and says whether it has any."""
        self._rules, self._flush = rules, flush and functools.cache(flush)
        self.has_guest = rules.user is not None
        self._rights = Rights(rules.user) if rules.user else None

    def stamp(self, path: bytes) -> Stamp:
        user, ours = self._rules.user, self._flush and self._flush(path)
        try:
            stamp = local.look_up(path, self._rights)
        except DeniedError as error:
            assert user is not None
            raise AccessError(
                f"user {user.uid} may not read {os.fsdecode(path)} through the service; {error}"
            ) from None
        except (OSError, ValueError) as error:
            # Another user has got this far by their own rights, and must learn nothing beyond.
            if b"\0" not in path and user is None:
                self._admit(os.path.realpath(path), path)
            raise refusal(path, error) from None
        self._admit(stamp.path, path)
        if self._rules.locks and not ours:
            writers.refuse_if_locked(stamp.path)
        return stamp

    def close(self) -> None:
        if self._rights:
            self._rights.close()

    def _admit(self, real: bytes, path: bytes) -> None:
        roots = self._rules.roots
        if roots and not any((real + b"/").startswith(root.rstrip(b"/") + b"/") for root in roots):
            raise AccessError(
                f"{os.fsdecode(path)} leads outside the folders that this daemon serves "
                f"({', '.join(map(os.fsdecode, roots))}); move the data under one of them, "
                "or add its folder to [server] roots"
            )


def refusal(path: bytes, error: Exception) -> Error:
    """Our error for the system's refusal to open a file."""
    name = os.fsdecode(path)
    if isinstance(error, local.NotAFileError):
        remedy = formats.of_folder(path) if error.folder else "name a file, or a glob of files"
        return DamagedError(f"{name} is {error}, not an HDF5 file; {remedy}")
    if isinstance(error, PermissionError):
        return AccessError(
            f"user {os.geteuid()} may not read {name}; "
            "check the permissions of the file and of its folders"
        )
    if isinstance(error, FileNotFoundError | NotADirectoryError | ValueError):
        return MissingFileError(f"there is no file {name}; check the path")
    return DamagedError(f"cannot open {name}: {error}; check the path and the storage")
