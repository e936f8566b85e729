"""Every error that h5prefetch raises, and the form in which one crosses a socket.

Each class also derives from the built-in that a user would catch. A message names the cause and
the remedy.
"""

import msgspec

MORE_THREADS = (
    "end some of your other processes, or raise `ulimit -u` or the container's limit on them"
)


class Error(Exception):
    """The base of every h5prefetch error."""

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return str(self.args[0]) if len(self.args) == 1 else super().__str__()


class UsageError(Error, ValueError):
    """An argument or a message that makes no sense."""


class AxisError(UsageError, IndexError):
    """An axis that the dataset does not have."""


class ArgumentTypeError(UsageError, TypeError):
    """An argument of the wrong type."""


class OutOfRangeError(Error, IndexError):
    """An index, selection or box outside the data."""


class ConfigError(Error, ValueError):
    """A bad setting."""


class MissingFileError(Error, FileNotFoundError):
    """A file that does not exist, or a glob that matches none."""


class MissingDatasetError(Error, KeyError):
    """A dataset or attribute that the file does not have."""


class MissingMemberError(MissingDatasetError, UsageError):
    """A member that a compound type does not have."""


class MissingLabelError(MissingDatasetError, UsageError):
    """A label, date or gene that a coordinate does not have."""


class DamagedError(Error, OSError, ValueError):
    """A file that is not HDF5, or stored data that cannot be read or decoded."""


class ChangedError(Error, OSError):
    """A file that changed after it was described."""


class TouchedError(ChangedError):
    """A file that has kept its size and modification time, and has to be described again."""


class RemoteError(Error, OSError):
    """A server that cannot be reached, keeps failing, or cannot send parts of a file."""


class UnsupportedError(Error, TypeError, ValueError):
    """Data that cannot be a batch, such as object references."""


class AccessError(Error, PermissionError):
    """A user or a file that the daemon may not serve."""


class BudgetError(Error, ValueError, MemoryError):
    """A batch or a chunk that the memory budget cannot hold."""


class DaemonError(Error, ConnectionError, RuntimeError):
    """A daemon that cannot be reached, started or understood."""


class WaitError(Error, TimeoutError, RuntimeError):
    """A batch that did not arrive within the loader's timeout."""


class DeviceError(Error, RuntimeError):
    """A GPU that is absent, full or unusable."""


class MissingPackageError(Error, ImportError, RuntimeError):
    """An optional package that is not installed."""


class ExistsError(Error, FileExistsError, ValueError):
    """A dataset that would be replaced."""


class WriteError(Error, OSError):
    """Data that could not be written."""


class Failure(msgspec.Struct, frozen=True):
    """An error as it travels between processes."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Error):
            kind, message = type(error).__name__, str(error)
        else:
            kind = DaemonError.__name__
            message = f"internal error, please report it: {type(error).__name__}: {error}"
        # File names that are not UTF-8 hold surrogates, which msgpack refuses.
        return cls(kind, message.encode(errors="backslashreplace").decode())

    def error(self) -> Error:
        return _KINDS.get(self.kind, DaemonError)(self.message)


_KINDS: dict[str, type[Error]] = {
    name: kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, Error)
}
