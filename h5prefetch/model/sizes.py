"""Sizes in bytes, as people type them and as they are shown."""

import numbers
import re
from decimal import Decimal

from h5prefetch.errors import ConfigError

_FORMS = 'write bytes, or a number and a unit, as "8GiB", "500 MB" or "25%"'
_SIZE = re.compile(r"\+?(?P<number>(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d\d?)?)\s*(?P<unit>[a-z%]*)")
_SEPARATED = re.compile(r"\d[,'\s]\d|\.\d+\.")


def _units() -> dict[str, int]:
    units = {"": 1, "b": 1, "byte": 1, "bytes": 1}
    for power, letter in enumerate("kmgtp", start=1):
        # A bare letter is binary, as it is to systemd, Docker and Slurm.
        units |= dict.fromkeys((letter, f"{letter}i", f"{letter}ib"), 1024**power)
        units[f"{letter}b"] = 1000**power
    return units


_UNITS = _units()


def parse_size(value: int | str, total: int | None = None) -> int:
    """The bytes in `value`. A percentage is of `total`, and is refused without one.

    KB, MB and GB are decimal; KiB, MiB, GiB and the bare K, M and G are binary. Case is no matter.
    """
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ConfigError(f"{value!r} is not a size: {_FORMS}")
    number, unit = _split(value)
    if unit == "%":
        return _share(value, number, total)
    if unit not in _UNITS:
        raise ConfigError(
            f"{value!r} has the unknown unit {unit!r}: "
            "use KiB, MiB, GiB or TiB (binary), KB, MB, GB or TB (decimal), or %"
        )
    if _UNITS[unit] == 1 and number != number.to_integral_value():
        raise ConfigError(f"{value!r} is not a whole number of bytes: {_FORMS}")
    return int(number * _UNITS[unit])


def format_size(n: float) -> str:
    """`n` bytes for a person to read, rounded: "512 B", "1.5 GiB", "64 MiB"."""
    if abs(n) < 1024:
        return f"{n:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        n /= 1024
        if abs(n) < 1023.5 or unit == "PiB":
            break
    digits = f"{n:.0f}" if abs(n) >= 100 else f"{n:.1f}".removesuffix(".0")
    return f"{digits} {unit}"


def _split(value: object) -> tuple[Decimal, str]:
    text = str(value).strip().lower()
    if match := _SIZE.fullmatch(text):
        return Decimal(match["number"]), match["unit"]
    if text.startswith("-"):
        raise ConfigError(f"{value!r} is negative: {_FORMS}")
    if _SEPARATED.search(text):
        raise ConfigError(
            f"{value!r} is ambiguous: use a point for decimals and nothing between thousands, "
            'as "1.5GiB" or "1500MB"'
        )
    raise ConfigError(f"{value!r} is not a size: {_FORMS}")


def _share(value: object, percent: Decimal, total: int | None) -> int:
    if total is None:
        raise ConfigError(f'{value!r} is a percentage of nothing here: give a size, as "1GiB"')
    if percent > 100:
        raise ConfigError(f"{value!r} is more than there is: give 100% or less")
    return int(percent * total / 100)
