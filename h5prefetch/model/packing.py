"""Values that are stored as scaled integers, or with a code for "missing", as netCDF does."""

from typing import Any, Literal

import msgspec
import numpy as np

from h5prefetch.model.arrays import Array

_BLOCK_ELEMENTS = 1 << 15
"""So that the steps in between stay in the processor's cache."""


class Packing(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What a dataset's attributes say of it."""

    scale: float | None = None
    offset: float | None = None
    single: bool = False
    """Whether to compute in float32, as xarray would. Otherwise it is float64."""
    kind: Literal["", "i", "u"] = ""
    """The signedness that the stored bits really have, where it is not the stored type's."""
    missing: tuple[int | float, ...] = ()
    """Values of that real type."""
    fault: str = ""
    """Why the attributes cannot be used."""

    @property
    def changes_values(self) -> bool:
        """Whether any of what a plain cast gives would be wrong, or just the missing values."""
        return bool(self.kind) or self.scale not in (None, 1) or self.offset not in (None, 0)

    def __str__(self) -> str:
        named = {"scale_factor": self.scale, "add_offset": self.offset}
        said = [f"{name} {value:g}" for name, value in named.items() if value is not None]
        said += ["_Unsigned"] * bool(self.kind)
        said += [f"{value:g} for missing" for value in self.missing]
        return self.fault or ", ".join(said)

    def unpack(self, stored: Array, dtype: np.dtype[Any]) -> Array:
        """A new array of the float type `dtype`, with NaN for what is missing."""
        result = np.empty(stored.shape, dtype)
        source, target = stored.reshape(-1), result.reshape(-1)
        if self.kind:
            source = source.view(f"{source.dtype.byteorder}{self.kind}{source.itemsize}")
        scaled = self.scale is not None or self.offset is not None
        exact = (np.float32 if self.single else np.float64) if scaled else dtype
        for start in range(0, len(source), _BLOCK_ELEMENTS):
            packed = source[start : start + _BLOCK_ELEMENTS]
            values = packed.astype(exact)
            if self.scale is not None:
                values *= self.scale
            if self.offset is not None:
                values += self.offset
            for code in self.missing:
                np.copyto(values, np.nan, where=packed == packed.dtype.type(code))
            target[start : start + _BLOCK_ELEMENTS] = values
        return result
