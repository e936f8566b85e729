"""Stored numbers that stand for others: scaled integers, times, codes, and marks for "missing"."""

from typing import Literal

import msgspec
import numpy as np

from h5prefetch.model.arrays import Array, Type

_BLOCK_ELEMENTS = 1 << 15
"""So that the steps in between stay in the processor's cache."""
_NOT_A_TIME = -(1 << 63)


class Clock(msgspec.Struct, frozen=True, gc=False):
    """Numbers count ticks since a moment, which is itself counted from 1970."""

    tick_nanoseconds: int
    seconds: int
    nanoseconds: int = 0

    def read(self, ticks: Array, dtype: Type) -> Array:
        """As `datetime64`. What is NaN, or beyond the range of nanoseconds, is NaT."""
        unit = 1 if np.datetime_data(dtype)[0] == "ns" or self.tick_nanoseconds == 1 else 1000
        tick, start = self.tick_nanoseconds // unit, self.seconds * 10**9 + self.nanoseconds
        start //= unit
        with np.errstate(all="ignore"):
            lost = ~(abs(ticks.astype(float) * tick + float(start)) < 9.223e18)
            if ticks.dtype.kind == "f":
                counts = _whole_units(np.where(lost, 0, ticks.astype(float)), tick)
            else:
                lost |= ticks == _NOT_A_TIME
                counts = ticks.astype(np.int64) * tick
        # The start may lie out of range, but sums that wrap around still end in the right place.
        counts += (start - _NOT_A_TIME) % (1 << 64) + _NOT_A_TIME
        counts[lost] = _NOT_A_TIME
        return counts.view("M8[ns]" if unit == 1 else "M8[us]").astype(dtype, copy=False)


def _whole_units(ticks: Array, tick: int) -> Array:
    """Through seconds and then by thousands, as xarray goes, so that both round alike."""
    second = next((each for each in (10**9, 10**6, 10**3) if tick % each == 0), 1)
    values, sizes = ticks * (tick // second), np.full(ticks.shape, second)
    for _ in range(3):
        finer = np.where((values % 1 != 0) & (sizes > 1), 1000, 1)
        values, sizes = values * finer, sizes // finer
    counts: Array = values.astype(np.int64) * sizes
    return counts


class Packing(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """How one dataset's stored numbers become its values."""

    scale: float | None = None
    offset: float | None = None
    single: bool = False
    """Whether to compute in float32, as xarray would. Otherwise it is float64."""
    kind: Literal["", "i", "u"] = ""
    """The signedness that the stored bits really have, where it is not the stored type's."""
    missing: tuple[int | float, ...] = ()
    """Values of that real type."""
    clock: Clock | None = None
    table: bytes = b""
    """The value of each code, in the delivered type. The last is that of any other number."""
    fault: str = ""
    """Why the attributes cannot be used."""

    @property
    def scales(self) -> bool:
        return self.scale not in (None, 1) or self.offset not in (None, 0)

    @property
    def changes_values(self) -> bool:
        """Whether any of what a plain cast gives would be wrong, or just the missing values."""
        return bool(self.kind) or self.scales

    def __str__(self) -> str:
        named = {"scale_factor": self.scale, "add_offset": self.offset}
        said = [f"{name} {value:.9g}" for name, value in named.items() if value is not None]
        said += ["_Unsigned"] * bool(self.kind)
        said += [f"{value:g} for missing" for value in self.missing]
        return self.fault or ", ".join(said)

    def real_type(self, stored: Type) -> Type:
        return np.dtype(f"{stored.byteorder}{self.kind}{stored.itemsize}") if self.kind else stored

    def unpack(self, stored: Array, dtype: Type) -> Array:
        """A new array of `dtype`, with NaN or NaT for what is missing."""
        result = np.empty(stored.shape, dtype)
        source, target = stored.reshape(-1).view(self.real_type(stored.dtype)), result.reshape(-1)
        for start in range(0, len(source), _BLOCK_ELEMENTS):
            block = slice(start, start + _BLOCK_ELEMENTS)
            target[block] = self._values(source[block], dtype)
        return result

    def _values(self, packed: Array, dtype: Type) -> Array:
        if self.table:
            table: Array = np.frombuffer(self.table, dtype)
            return table.take(packed.astype(np.int64).clip(-1, len(table) - 1))
        values = packed
        if self.scales:
            values = packed.astype(np.float32 if self.single else np.float64)
            if self.scale is not None:
                values *= self.scale
            if self.offset is not None:
                values += self.offset
        timed = self.clock is not None and dtype.kind == "M"
        if self.clock is not None and timed:
            values = self.clock.read(values, dtype)
        elif values is packed:
            values = packed.astype(dtype)
        for code in self.missing if values.dtype.kind in "fM" else ():
            gone = packed == packed.dtype.type(code)
            np.copyto(values, np.array("NaT" if timed else "nan", values.dtype), where=gone)
        return values
