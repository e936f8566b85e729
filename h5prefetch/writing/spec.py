"""What a Writer was asked to make, checked before the file is touched."""

import dataclasses
import math
import operator
from typing import Any

import h5py
import imagecodecs
import numpy as np
import numpy.typing as npt

from h5prefetch.errors import ArgumentTypeError, UnsupportedError, UsageError
from h5prefetch.model import dtypes

TEXT: np.dtype[Any] = h5py.string_dtype()

_REFERENCES_A_CHUNK = 1024
_CHUNK_BYTES = 1 << 20
_WHOLE_SAMPLE_BYTES = 8 << 20
_MOST_CHUNK_BYTES = (1 << 31) - 1
_MOST_BYTES = 1 << 62
_MOST_AXES = 32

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


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """A dataset of `length` samples, or a growing one. It is contiguous if `chunks` is None."""

    sample_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    length: int | None
    chunks: tuple[int, ...] | None
    codec: Codec

    @property
    def row_bytes(self) -> int:
        return math.prod(self.sample_shape) * self.dtype.itemsize

    def options(self) -> dict[str, Any]:
        """The arguments of h5py's `create_dataset`."""
        shape = (self.length or 0, *self.sample_shape)
        if self.chunks is None:
            return {"shape": shape, "dtype": self.dtype}
        # A chunk cannot be empty, nor longer than a fixed axis, so an empty axis is unlimited.
        limits = tuple(size or None for size in shape)
        layout = {"shape": shape, "maxshape": limits, "chunks": self.chunks}
        return {"dtype": self.dtype, **layout, **self.codec.options()}


@dataclasses.dataclass(frozen=True)
class Request:
    """A Writer's arguments. The first batch supplies a missing shape or type."""

    sample_shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    length: int | None
    chunks: tuple[int, ...] | bool
    codec: Codec
    ragged: bool
    """Whether each sample was said to be an array of any length."""

    @classmethod
    def parse(
        cls, sample_shape: Any, dtype: Any, length: Any, chunks: Any, compression: Any
    ) -> "Request":
        ragged = isinstance(sample_shape, list | tuple) and tuple(sample_shape) == (None,)
        sample_shape = () if ragged else sample_shape
        if ragged and dtype is not None and not storable(dtype).hasobject:
            dtype = h5py.vlen_dtype(np.dtype(dtype))
        return cls(
            None if sample_shape is None else _sizes("sample_shape", sample_shape, 0),
            None if dtype is None else storable(dtype),
            None if length is None else _size("length", length, 0),
            bool(chunks) if isinstance(chunks, bool | None) else _sizes("chunks", chunks, 1),
            Codec.parse(compression),
            ragged,
        )

    def spec(self, sample_shape: tuple[int, ...], dtype: np.dtype[Any]) -> OutputSpec:
        shape = sample_shape if self.sample_shape is None else self.sample_shape
        if self.dtype is None:
            dtype = storable(dtype)
        elif self.dtype.hasobject or not dtype.hasobject:
            dtype = self.dtype
        if len(shape) >= _MOST_AXES:
            raise UsageError(f"an HDF5 dataset has at most {_MOST_AXES} axes")
        if (self.length or 1) * math.prod(shape) * dtype.itemsize > _MOST_BYTES:
            raise UsageError(f"no file can hold {self.length or 1} samples of shape {shape}")
        # HDF5 would compress only the references to variable-length values.
        codec = Codec() if dtype.hasobject else self.codec
        if self.chunks is False and self.length is not None and codec.name is None:
            return OutputSpec(shape, dtype, self.length, None, codec)
        if not isinstance(self.chunks, bool):
            chunks = self.chunks
        else:
            chunks = _default_chunks(shape, dtype.itemsize)
            if dtype.hasobject:
                chunks = (max(1, _REFERENCES_A_CHUNK // math.prod(chunks[1:])), *chunks[1:])
        chunks = (min(chunks[0], self.length or chunks[0]), *chunks[1:]) if chunks else ()
        _check_chunks(chunks, shape, dtype.itemsize)
        return OutputSpec(shape, dtype, self.length, chunks, codec)


def storable(dtype: npt.DTypeLike) -> np.dtype[Any]:
    try:
        result = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"dtype must be a NumPy type, not {dtype!r}") from error
    if result.kind in "UT":
        return TEXT
    if h5py.check_string_dtype(result):
        return result
    element = element_type(result)
    values = result if element is None else element
    if values.subdtype or not _is_plain(values):
        raise UnsupportedError(
            "a Writer stores numbers, booleans, text, records of a fixed size and arrays of those, "
            f"not {values}. Cast the data, or write it with h5py"
        )
    return result if element is None else h5py.vlen_dtype(dtypes.native(element))


def element_type(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Of variable-length arrays. None for any other type."""
    element = h5py.check_vlen_dtype(dtype)
    return None if element is None or element is str or element is bytes else np.dtype(element)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return all(_is_plain(dtype[name].base) for name in dtype.names)
    return dtype.kind in "biufcS" and dtype.itemsize > 0


def _default_chunks(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Whole samples, which suit a loader best, unless one is too large to compress at once."""
    sample = [max(1, size) for size in shape]
    for axis in range(len(sample)):
        while math.prod(sample) * itemsize > _WHOLE_SAMPLE_BYTES and sample[axis] > 1:
            sample[axis] = -(-sample[axis] // 2)
    return (max(1, _CHUNK_BYTES // (math.prod(sample) * itemsize)), *sample)


def _check_chunks(chunks: tuple[int, ...], shape: tuple[int, ...], itemsize: int) -> None:
    if len(chunks) != len(shape) + 1 or any(
        0 < size < chunk for chunk, size in zip(chunks[1:], shape, strict=True)
    ):
        raise UsageError(
            f"chunks {chunks} do not suit samples of shape {shape}. Give a number of rows, then "
            "a size within each axis of a sample"
        )
    if math.prod(chunks) * itemsize > _MOST_CHUNK_BYTES:
        raise UsageError(f"chunks {chunks} take 2 GiB or more each. Make them smaller")


def _sizes(name: str, value: Any, least: int) -> tuple[int, ...]:
    return tuple(_size(name, size, least) for size in (value if np.iterable(value) else [value]))


def _size(name: str, value: Any, least: int) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} takes whole numbers, not {value!r}") from None
    if size < least:
        raise UsageError(f"{name} takes numbers from {least} up, not {size}")
    return size
