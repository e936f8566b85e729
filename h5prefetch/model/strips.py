"""How a table lies in the disk cache, as far as its readers need to know.

A table there is numbered strips, each a run of bytes that is cut into blocks, and each block has a
checksum. `planner/disk.py` says which rows they hold.
"""

from bisect import bisect_right

import msgspec

MARK_BYTES = 8
"""Of a checksum."""
LINE_BYTES = 24
"""Of a segment's index: a strip, its offset, and that of its checksums."""
STRIP_SEEDS = 1 << 28
"""A block's seed is its table's, plus this for each strip before its own, plus its number there."""


class RowLayout(msgspec.Struct, array_like=True):
    """How rows become blocks of strips, where each block is a row or a slice of one."""

    seed: int
    cuts: list[int]
    """Where one slice of a row ends and the next begins."""
    starts: list[int]
    first_bands: list[int]
    row_bytes: list[int]
    lead_shapes: list[list[int]]
    band_shapes: list[list[int]]
    """These five are by part. The first two end with the total."""

    def locate(self, row: int) -> tuple[int, int, int]:
        """Its band, its number within that, and its size."""
        part = bisect_right(self.starts, row) - 1
        rest, band, inside, bands, rows = row - self.starts[part], 0, 0, 1, 1
        for length, depth in zip(
            self.lead_shapes[part][::-1], self.band_shapes[part][::-1], strict=True
        ):
            rest, position = divmod(rest, length)
            band, inside = band + position // depth * bands, inside + position % depth * rows
            bands, rows = bands * -(-length // depth), rows * depth
        return self.first_bands[part] + band, inside, self.row_bytes[part]
