"""Why a path that a user gave leads to no file, where the path or its folder shows it."""

import os
import re

from h5prefetch.model.urls import is_url

_URL = re.compile(rb"(?:^|/)(?:(\w[\w+.-]+)://|(https?|ftp|s3a?|gs|gcs|az|abfss?|hdfs|hf):/)")
_LEFTOVERS = {
    "unpack that first": (b".gz", b".zip", b".bz2", b".xz", b".zst", b".tar", b".tar.gz"),
    "let its download finish": (b".part", b".partial", b".crdownload", b".incomplete"),
    "name that, with its ending": (b".h5", b".hdf5"),
}


def explain(path: bytes) -> str:
    """The cause and the remedy. Empty if nothing shows."""
    if url := _URL.search(path):
        scheme = (url[1] or url[2]).decode()
        if is_url(f"{scheme}://".encode()):
            return f"a Path drops one of the slashes after {scheme}:, so give a URL as a string"
        return (
            f"{scheme}:// makes it a URL, and only s3://, gs://, az://, http:// and https:// can "
            "be read: download it, or mount its store, and give that path"
        )
    # The first level that is missing is the one to explain.
    missing = path.rstrip(b"/")
    while (folder := os.path.dirname(missing)) not in (b"", b"/") and not os.path.exists(folder):
        missing = folder
    if os.path.isfile(folder):
        return (
            f"{os.fsdecode(folder)} is a file, not a folder: unpack it if it is an archive, and "
            "if it is HDF5, give the rest of the path as the field"
        )
    return _dangling(missing) or _left_over(missing) or _shell_syntax(path[len(folder) :])


def _dangling(path: bytes) -> str:
    try:
        target = os.readlink(path)
    except OSError:
        return ""
    name = os.fsdecode(path)
    if b"annex/objects/" in target:
        return f"{name} is a git-annex link with no content here: run `git annex get` on it"
    if b".dvc/cache/" in target:
        return f"{name} is a link into a DVC cache that lacks it: run `dvc pull`"
    return (
        f"{name} is a broken symlink to {os.fsdecode(target)}, which does not exist: mount or "
        "restore that, or mend the link"
    )


def _left_over(path: bytes) -> str:
    if os.path.lexists(path + b".dvc"):
        return f"{os.fsdecode(path)}.dvc shows that DVC holds it: run `dvc pull`"
    for remedy, endings in _LEFTOVERS.items():
        for ending in endings:
            if os.path.lexists(path + ending):
                return f"there is {os.fsdecode(path + ending)}: {remedy}"
    return ""


def _shell_syntax(path: bytes) -> str:
    if re.search(rb"\$\{?\w", path):
        return "variables in a path are not expanded: use os.path.expandvars"
    if re.search(rb"\{.*(,|\.\.).*\}", path):
        return "braces in a path are not expanded: use a glob with *, or a list of paths"
    return ""
