"""The releases of h5py and torch whose insides the hooks know. On others nothing is hooked."""

import re
import sys

SUPPORTED = {"h5py": ((3, 12), (3, 16)), "torch": ((2, 4), (2, 13))}


def fault(name: str) -> str:
    """Why this library, which has been imported, is left alone. Empty if it is not."""
    version, (oldest, newest) = str(sys.modules[name].__version__), SUPPORTED[name]
    if oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        return ""
    span = " to ".join(".".join(map(str, each)) for each in (oldest, newest))
    return f"it supports {name} {span}, and this is {version}; see if a newer h5prefetch does"
