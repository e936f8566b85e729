"""The compressions that a Writer offers. Each encoder releases the GIL."""

import dataclasses
from typing import Any

import imagecodecs

from h5prefetch.errors import UsageError

Compression = str | int | tuple[str, int] | None

_LEVELS = {"gzip": range(10), "zstd": range(1, 23), "lzf": range(0)}
_DEFAULT_LEVELS = {"gzip": 4, "zstd": 3, "lzf": 0}
_FILTER_SKIPPED = 1


@dataclasses.dataclass(frozen=True)
class Codec:
    name: str | None = None
    level: int = 0

    @classmethod
    def parse(cls, compression: Compression) -> "Codec":
        match compression:
            case None | False:
                return cls()
            case True:
                return cls.parse("gzip")
            case int(level):  # As in h5py.
                return cls.parse(("gzip", level))
            case str(name) if name in _LEVELS:
                return cls(name, _DEFAULT_LEVELS[name])
            case (str(name), int(level)) if level in _LEVELS.get(name, ()):
                return cls(name, level)
        raise UsageError(
            "compression must be None, 'gzip', 'lzf', 'zstd', ('gzip', 0 to 9) or "
            f"('zstd', 1 to 22), not {compression!r}"
        )

    def options(self) -> dict[str, Any]:
        """The arguments that make h5py record this filter."""
        if self.name == "zstd":
            import hdf5plugin

            return dict(hdf5plugin.Zstd(clevel=self.level))
        level = self.level if self.name == "gzip" else None
        return {"compression": self.name, "compression_opts": level}

    def encode(self, data: memoryview) -> tuple[Any, int]:
        """A chunk's stored bytes, which may be `data` itself, and its filter mask."""
        if self.name == "gzip":
            return imagecodecs.deflate_encode(data, self.level), 0
        if self.name == "zstd":
            return imagecodecs.zstd_encode(data, self.level), 0
        if self.name is None:
            return data, 0
        try:
            packed = imagecodecs.lzf_encode(data)
        except imagecodecs.LzfError:
            return data, _FILTER_SKIPPED
        return (packed, 0) if len(packed) < len(data) else (data, _FILTER_SKIPPED)
