"""What a table is called in the disk cache.

A key must change whenever the data may have, and in a named folder it should be the same on every
node. So there a file is known by its path within its file system, its size, its modification time
and its change time, and not by its mount point, device or inode. Two nodes that disagree all the
same only fill two entries.
"""

import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from msgspec.structs import replace

from h5prefetch import __version__
from h5prefetch.model import dtypes
from h5prefetch.model.layout import Layout, Stamp
from h5prefetch.model.urls import is_url
from h5prefetch.planner.disk import block_rows
from h5prefetch.planner.geometry import Geometry
from h5prefetch.planner.table import Table
from h5prefetch.storage.cache_entry import LOCAL_DISKS
from h5prefetch.system.machine import Mount, mounts

_FORMAT = f"segments-1 {__version__}".encode()
_ONE_MACHINE = {*LOCAL_DISKS, "tmpfs"} - {"overlay"}
_TRUE_CHANGE_TIMES = {"nfs", "nfs4", "lustre", "gpfs", "ceph", "beegfs"}
"""Others, such as FUSE mounts, may show the modification time, which anybody can set back."""
_SAMPLED_BYTES, _LEAST_SAMPLE_BYTES = 32 << 20, 64 << 10
"""So there a digest of the content is part of the key: of so much in all, and of each file."""
_PLACES = _SAMPLING_THREADS = 16
_FEW_FILES = 256
"""So many are sampled wherever they are shared, since a node may see their times late."""
_SECOND = 10**9


def digests(table: Table, portable: bool) -> tuple[bytes, bytes]:
    """One of what the user has named, and one of all that the saved bytes depend on.

    It blocks, and raises OSError.
    """
    name, version = (hashlib.blake2b(_FORMAT, digest_size=16) for _ in range(2))
    views = {kind: _view(kind, table.boxes) for kind in {part.geometry for part in table.parts}}
    layouts = [part.layout for part in table.parts]
    if portable:
        stamps = _portable_stamps({stamp for layout in layouts for stamp in _stamps(layout)})
        layouts = [_restamped(layout, stamps.__getitem__) for layout in layouts]
    for layout, part in zip(layouts, table.parts, strict=True):
        name.update(msgspec.msgpack.encode((layout.file.path, layout.path, views[part.geometry])))
        version.update(msgspec.msgpack.encode((layout, views[part.geometry])))
    return name.digest(), version.digest()


def _view(geometry: Geometry, boxes: bool) -> bytes:
    picks = [repr(pick) for pick in geometry.cut.picks]
    grid = geometry.block, geometry.as_runs, geometry.unit_columns, block_rows(geometry, boxes)
    members = geometry.conversion.members
    converted = members and (members.paths, members.stacked), geometry.conversion.unpack
    view = geometry.cut.axes, picks, dtypes.encode(geometry.dtype), converted, boxes, grid
    return hashlib.blake2b(msgspec.msgpack.encode(view), digest_size=16).digest()


def _stamps(layout: Layout) -> Iterator[Stamp]:
    yield from (layout.file, *layout.depends)
    for box in layout.boxes:
        yield from _stamps(box.source)


def _restamped(layout: Layout, new: Callable[[Stamp], Stamp]) -> Layout:
    """How other files were found does not matter, since `depends` says which they were."""
    boxes = tuple(replace(box, source=_restamped(box.source, new)) for box in layout.boxes)
    file, depends = new(layout.file), tuple(map(new, layout.depends))
    return replace(layout, file=file, depends=depends, boxes=boxes, opened_as=b"", cwd=b"")


def _portable_stamps(stamps: set[Stamp]) -> dict[Stamp, Stamp]:
    points, found, sampled = {os.fsencode(each.point): each for each in mounts()}, {}, {}

    @functools.cache
    def mount_of(path: bytes) -> Mount:
        unknown = Mount("/", "/", "unknown", "", "")
        return points.get(path) or (unknown if path == b"/" else mount_of(os.path.dirname(path)))

    @functools.cache
    def system(mount: Mount) -> Any:
        """What tells a file system from others that have the same paths and times."""
        if mount.kind in _ONE_MACHINE:
            return os.statvfs(mount.point).f_fsid
        return b"" if mount.source.startswith("/dev/") else os.fsencode(mount.source)

    for stamp in stamps:
        if is_url(stamp.path):
            found[stamp] = stamp
            continue
        mount = points.get(stamp.path) or mount_of(os.path.dirname(stamp.path))
        root, point = (os.fsencode(each.rstrip("/")) for each in (mount.root, mount.point))
        inside = root + stamp.path[len(point) :]
        path = msgspec.msgpack.encode((system(mount), inside))
        inode = stamp.instance_mark * (mount.kind in _ONE_MACHINE)
        found[stamp] = Stamp(path, stamp.size, stamp.content_mark, stamp.status_mark, inode)
        if mount.kind not in _ONE_MACHINE | _TRUE_CHANGE_TIMES:
            sampled[stamp] = max(_LEAST_SAMPLE_BYTES, _SAMPLED_BYTES // len(stamps))
        elif mount.kind in _TRUE_CHANGE_TIMES and len(stamps) <= _FEW_FILES:
            sampled[stamp] = _LEAST_SAMPLE_BYTES
    _outlast_their_second(stamps)
    with ThreadPoolExecutor(_SAMPLING_THREADS) as pool:
        for stamp, digest in zip(
            sampled, pool.map(_sample, sampled, sampled.values()), strict=True
        ):
            found[stamp] = replace(found[stamp], instance_mark=digest)
    return found


def _outlast_their_second(stamps: set[Stamp]) -> None:
    """Where times are whole seconds, a file that is written again at once keeps its stamp."""
    ages = (time.time() - s.status_mark / _SECOND for s in stamps if not s.status_mark % _SECOND)
    time.sleep(max((1 - age for age in ages if 0 <= age < 1), default=0))


def _sample(stamp: Stamp, nbytes: int) -> int:
    """Of the whole file, if it is no larger."""
    digest, size = hashlib.blake2b(digest_size=7), -(-min(nbytes, stamp.size) // _PLACES)
    with open(stamp.path, "rb", buffering=0) as file:
        for number in range(_PLACES):
            offset = (stamp.size - size) * number // (_PLACES - 1)
            digest.update(os.pread(file.fileno(), size, offset))
    return int.from_bytes(digest.digest())
