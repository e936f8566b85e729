"""Where files live.

A place is a context manager. It is given an empty scratch folder, and yields the folder to write
files into and a function from a file's name, or a glob, to what `Dataset` is given for it.
"""

import contextlib


@contextlib.contextmanager
def plain(scratch):
    yield scratch, lambda name: scratch / name


@contextlib.contextmanager
def behind_a_link(scratch):
    folder, link = scratch / "données 1", scratch / "link"
    folder.mkdir()
    link.symlink_to(folder)
    yield folder, lambda name: str(link / name)


PLACES = [plain, behind_a_link]
