"""The order of file and dataset names, and the names that have a meaning of their own."""

import re

EXAMPLES = b"\0examples"
"""Asked for as an attribute, it gives a few of the dataset's own values."""
CONTENTS = b"\0contents"
"""Asked for as an attribute, it gives the whole of a list of integers."""
ANY_DEPTH = b"**"

_DIGITS = re.compile(rb"(\d+)")


def natural_key(name: bytes) -> tuple[list[bytes | int], bytes]:
    """A sort key that puts `pt-2` before `pt-10`, and keeps each folder's names together."""
    # NUL sorts before every character, so `a/z` comes before `a-b/a`.
    pieces: list[bytes | int] = list(_DIGITS.split(name.replace(b"/", b"\0")))
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, name


def match_key(pattern: bytes, name: bytes) -> tuple[list[bytes | int], bytes]:
    """The place of a name among a pattern's matches.

    Under `**` groups may nest. Their order must not depend on what follows the last wildcard, or
    `**/a` and `**/z` would pair wrongly.
    """
    if ANY_DEPTH in pattern and ANY_DEPTH in pattern.split(b"/"):
        tail = pattern.rpartition(b"*")[2].split(b"/")[1:]
        count = sum(level not in (b"", b".") for level in tail)
        name = b"/".join(name.split(b"/")[: -count or None])
    return natural_key(name)
