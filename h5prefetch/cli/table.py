"""Aligned tables for a terminal."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

_FIGURE = re.compile(r"-?|[-+~<>]?[\d,.]+ ?[\w%/\N{MULTIPLICATION SIGN}]{0,9}")


def render(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lines of aligned cells. A column of figures, with or without units, is set to the right."""
    table = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    columns = [_aligned(column) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def printable(text: str) -> str:
    """`text` with escapes for control characters and stray bytes, which names in files can hold."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _aligned(column: Sequence[str]) -> list[str]:
    widest = max(map(_width, column))
    figures = any(column[1:]) and all(map(_FIGURE.fullmatch, column[1:]))
    padded = [(" " * (widest - _width(cell)), cell) for cell in column]
    return [space + cell if figures else cell + space for space, cell in padded]


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(each) in "WF" for each in text)
    return len(text) + wide - sum(bool(unicodedata.combining(each)) for each in text)
