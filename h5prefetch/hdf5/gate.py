"""Where a name becomes a file: where it is looked for, and the roots, rights and locks to pass."""

import functools
import os
from collections.abc import Callable, Sequence

from h5prefetch.errors import AccessError, ChangedError, DamagedError, Error, MissingFileError
from h5prefetch.hdf5.requests import Node, Rules
from h5prefetch.hdf5.worker import formats
from h5prefetch.model import urls
from h5prefetch.model.layout import Stamp
from h5prefetch.storage import local, writers
from h5prefetch.storage.remote import current
from h5prefetch.storage.rights import DeniedError, Rights


class Gate:
    """For one request, on one thread."""

    def __init__(self, rules: Rules, flush: Callable[[bytes], bool] | None = None) -> None:
        """`flush` does so for this process's writers of a file, and says whether it has any."""
        self._rules, self._flush = rules, flush and functools.cache(flush)
        self.has_guest = rules.user is not None
        self._rights = Rights(rules.user) if rules.user else None
        self.marks: dict[bytes, set[int]] = {}
        """By path, for the files in which a `Writer` has rows to come."""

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
        if self._rules.locks and not ours and (marks := writers.read_marks(stamp.path)):
            self.marks[stamp.path] = marks
        return stamp

    def check_written(self, node: Node) -> None:
        marks = self.marks[node.file.path]
        if node.address in marks and self._rules.process not in marks:
            raise ChangedError(
                f"a Writer in another process has rows of {node} still to write, which would read "
                "as zeros. Wait until it is closed, or leave out its `length`, so that the dataset "
                "has only the rows that were flushed"
            )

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


class Scope:
    """Every file that a worker opens is named through one of these."""

    def __init__(self, cwd: bytes, gate: Gate | None = None) -> None:
        """Reads need no gate: the daemon takes values only from files that were described."""
        self.cwd = cwd
        self.gate = gate or Gate(Rules())
        self.stamps: dict[Stamp, None] = {}
        """The files used, in order."""
        self.used_cwd = False
        self.settled = True
        """False once the result could change though none of those files does."""
        self.growing = False
        """True once the extent of a virtual dataset has come from those of its sources."""

    def fresh(self) -> "Scope":
        """One with the same rules, that has used no file yet."""
        return Scope(self.cwd, self.gate)

    def use(self, *stamps: Stamp) -> None:
        for stamp in stamps:
            self.stamps[stamp] = None

    def reach(self, node: Node) -> Node:
        if node.file.path in self.gate.marks:
            self.settled = False  # The next to ask may be another process.
            self.gate.check_written(node)
        return node

    def stamp(self, path: bytes, origin: Stamp | None = None) -> Stamp:
        """The identity of the regular file at an absolute path, or at a URL that `origin` names."""
        if urls.is_url(path):
            [stamp] = current.get().look([path], origin)
        else:
            stamp = self.gate.stamp(path)
        self.stamps[stamp] = None
        return stamp

    def locate(self, name: bytes, origin: Node, variable: bytes) -> tuple[Stamp, bytes]:
        """The file that a link or virtual source names, and the path that it was found by.

        The order is HDF5's: an absolute name as it is, and then its last part, or a relative name,
        in the folders of an environment variable, beside the file, in the working directory and
        beside the target of a symlinked file. What a remote file names is only ever beside it.
        """
        if urls.is_url(origin.file.path):
            return self.beside_remote(name, origin)
        beside = os.path.dirname(origin.opened_as)
        prefixes = os.environb.get(variable, b"").replace(b"${ORIGIN}", beside).split(b":")
        folders = [os.path.join(self.cwd or b"/", prefix) for prefix in prefixes if prefix]
        folders += [beside, self.cwd, os.path.dirname(origin.file.path)]
        if os.path.isabs(name):
            try:
                return self.stamp(name), name
            except MissingFileError:
                self.settled = False
                name = os.path.basename(name)
        stamp, folder = self.search(name, folders, origin)
        return stamp, os.path.join(folder, name)

    def locate_soon(self, names: Sequence[bytes], origin: Node) -> None:
        file = origin.file
        if urls.is_url(file.path):
            current.open_soon([urls.beside(file.path, n) for n in names if n != b"."], file)

    def search(self, name: bytes, folders: list[bytes], origin: Node) -> tuple[Stamp, bytes]:
        """The file in the first of `folders` that has it, and that folder."""
        own = (os.path.dirname(origin.opened_as), os.path.dirname(origin.file.path))
        folders = [folder for folder in dict.fromkeys(folders) if folder]
        refused = None
        for folder in folders:
            through_cwd = folder == self.cwd and folder not in own
            try:
                stamp = self.stamp(os.path.join(folder, name))
            except MissingFileError:
                self.settled = False
                continue
            except AccessError as error:
                if not through_cwd:
                    raise
                refused = str(error)  # Clients often run outside the roots.
                continue
            self.used_cwd |= folder not in own
            return stamp, folder
        need = f"{origin} needs the file {os.fsdecode(name)!r}, which is not"
        if refused:
            raise AccessError(f"{need} beside it, and {refused}") from MissingFileError(name)
        raise MissingFileError(
            f"{need} in {' or '.join(map(os.fsdecode, folders))}; "
            "put it beside the file that names it"
        )

    def beside_remote(self, name: bytes, origin: Node) -> tuple[Stamp, bytes]:
        url = urls.beside(origin.file.path, name)
        try:
            return self.stamp(url, origin.file), url
        except MissingFileError:
            self.settled = False
            raise MissingFileError(
                f"{origin} needs the file {os.fsdecode(name)!r}, which is not at "
                f"{os.fsdecode(url)}; put it beside the file that names it"
            ) from None
