"""Where files live.

A place is a context manager. It is given an empty scratch folder, and yields the folder to write
files into and a function from a file's name, or a glob, to what `Dataset` is given for it.
"""

import contextlib
import itertools
import os

from web import KEYS, WebServer

from h5prefetch.model.names import natural_key


@contextlib.contextmanager
def plain(scratch):
    yield scratch, lambda name: scratch / name


@contextlib.contextmanager
def behind_a_link(scratch):
    folder, link = scratch / "données 1", scratch / "link"
    folder.mkdir()
    link.symlink_to(folder)
    yield folder, lambda name: str(link / name)


@contextlib.contextmanager
def _served(scratch):
    """Now and then the server is busy. It cannot list, so globs are expanded here."""
    folder, requests = scratch / "bucket", itertools.count(1)
    folder.mkdir()

    def names(name):
        found = (os.fsencode(path.name) for path in folder.glob(name))
        return [each.decode() for each in sorted(found, key=natural_key)]

    with contextlib.closing(WebServer(scratch)) as server:
        server.meddle = lambda reply: next(requests) % 97 or reply.refuse(503)
        yield folder, server.url, names


@contextlib.contextmanager
def behind_http(scratch):
    with _served(scratch) as (folder, url, names):
        yield folder, lambda name: _one_or_all([f"{url}/bucket/{n}?sig=1" for n in names(name)])


@contextlib.contextmanager
def in_a_bucket(scratch):
    with _served(scratch) as (folder, url, names):
        # Each program has a process of its own.
        os.environ.update({f"AWS_{name.upper()}": value for name, value in KEYS.items()})
        os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = url
        yield folder, lambda name: _one_or_all([f"s3://bucket/{n}" for n in names(name)])


def _one_or_all(urls):
    return urls[0] if len(urls) == 1 else urls


PLACES = [plain, behind_a_link, plain, behind_a_link, behind_http, in_a_bucket]
