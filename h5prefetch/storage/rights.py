"""What another user could open, worked out by a daemon that cannot become that user.

A path is walked one name at a time, as the kernel walks it, and each step is judged on the
descriptor that the next one starts from. So a symlink that is swapped meanwhile gains nothing.
"""

import errno
import os
import re
import stat
import struct
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

_READ, _SEARCH = 4, 1
_MOST_SYMLINKS = 40  # As in Linux.
_MOST_FOLDERS = 32
_POSIX_ENTRY = struct.Struct("<HHI")
_NAMED_USER, _OWN_GROUP, _NAMED_GROUP = 0x02, 0x04, 0x08
_NFS4_ENTRY = struct.Struct(">IIII")
_NFS4_RIGHTS = {_READ: 0x01, _SEARCH: 0x20}
_ALLOW, _DENY, _INHERIT_ONLY = 0, 1, 0x08
# Mounts that go by each user's tickets, or that only whoever mounted them may enter.
_PERSONAL_MOUNT = re.compile(
    rb"^\d+ \d+ (\d+):(\d+) .* - "
    rb"(?:afs |auristorfs |fuse(?!.*allow_other)|.*,(?:sec=krb5|multiuser))",
    re.MULTILINE,
)


class User(msgspec.Struct, frozen=True):
    uid: int
    groups: frozenset[int]


class DeniedError(PermissionError):
    """The user may not, whatever this process may."""


class _Place(NamedTuple):
    descriptor: int
    status: os.stat_result
    real: bytes
    """Its path with no symlink, which is empty for the root."""


class Rights:
    """For one thread and one request, since it judges each folder only once."""

    def __init__(self, user: User) -> None:
        self._user = user
        self._folders: dict[bytes, _Place] = {}
        self._symlinks = 0
        self._personal: set[int] | None = None

    def look_up(self, path: bytes) -> tuple[bytes, os.stat_result]:
        """The real path and the status of what an absolute path leads to. Raises OSError."""
        self._begin()
        place = self._walk(path)
        try:
            self._demand(_READ, place)
            if stat.S_ISDIR(place.status.st_mode):
                self._demand(_SEARCH, place)
        finally:
            os.close(place.descriptor)
        return place.real, place.status

    def reaches(self, path: bytes) -> bool:
        """Whether the user can get into the path's folder. A stamp covers the file's own rights."""
        if (folder := path.rpartition(b"/")[0]) not in self._folders:
            self._begin()
            try:
                self._enter(folder)
            except OSError:
                return False
        return True

    def close(self) -> None:
        while self._folders:
            os.close(self._folders.popitem()[1].descriptor)

    def _begin(self) -> None:
        self._symlinks = 0
        if len(self._folders) > _MOST_FOLDERS:
            self.close()

    def _enter(self, folder: bytes) -> _Place:
        if folder not in self._folders:
            place = self._walk(folder, os.O_DIRECTORY)  # The flag wakes an automount.
            try:
                self._demand(_SEARCH, place)
                real = os.readlink(b"/proc/self/fd/%d" % place.descriptor).rstrip(b"/")
            except BaseException:
                os.close(place.descriptor)
                raise
            self._folders[folder] = place._replace(real=real)
        return self._folders[folder]

    def _walk(self, path: bytes, flags: int = 0) -> _Place:
        folder, _, name = path.rpartition(b"/")
        parent, _, real = self._enter(folder) if path else (None, None, b"")
        name = name or (b"." if path else b"/")
        try:
            descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW | flags, dir_fd=parent)
        except NotADirectoryError:
            if not stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
                raise
        else:
            if not stat.S_ISLNK((status := os.fstat(descriptor)).st_mode):
                return _Place(descriptor, status, real + b"/" + name)
            os.close(descriptor)
        self._symlinks += 1
        if self._symlinks > _MOST_SYMLINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        return self._walk(os.path.join(folder + b"/", os.readlink(name, dir_fd=parent)), flags)

    def _demand(self, right: int, place: _Place) -> None:
        descriptor, status, _ = place
        if self._personal is None:
            with open("/proc/self/mountinfo", "rb") as mounts:
                found = _PERSONAL_MOUNT.findall(mounts.read())
            self._personal = {os.makedev(int(major), int(minor)) for major, minor in found}
        if status.st_dev in self._personal:
            raise DeniedError(
                "its file system does not show who may read what, so start an h5prefetchd of "
                "your own"
            )
        if not _allows(self._user, right, b"/proc/self/fd/%d" % descriptor, status):
            raise DeniedError("check the permissions of the file and of its folders")


def _allows(user: User, right: int, path: bytes, status: os.stat_result) -> bool:
    acl = b""
    try:
        acl = os.getxattr(path, "system.posix_acl_access")
    except OSError as error:
        if error.errno == errno.ENOTSUP and (nfs4 := _nfs4_acl(path)):
            return _nfs4_allows(user, right, nfs4, status)
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
    mode = status.st_mode
    if user.uid == status.st_uid:
        return bool(mode >> 6 & right)
    # With an ACL, the group's bits of the mode are a mask, and Linux ignores the ACL if it is 0.
    granted = [right] if status.st_gid in user.groups else []
    if acl and mode & stat.S_IRWXG:
        entries = list(_POSIX_ENTRY.iter_unpack(acl[4:]))
        granted = [bits for tag, bits, who in entries if (tag, who) == (_NAMED_USER, user.uid)] or [
            bits
            for tag, bits, who in entries
            if {_OWN_GROUP: status.st_gid, _NAMED_GROUP: who}.get(tag) in user.groups
        ]
    return any(bits & mode >> 3 & right for bits in granted) if granted else bool(mode & right)


def _nfs4_acl(path: bytes) -> bytes:
    try:
        return os.getxattr(path, "system.nfs4_acl")
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return b""


def _nfs4_allows(user: User, right: int, acl: bytes, status: os.stat_result) -> bool:
    """Only the server knows who a name is, so one that denies counts, and one that allows not."""
    roles = {
        b"OWNER@": user.uid == status.st_uid,
        b"GROUP@": status.st_gid in user.groups,
        b"EVERYONE@": True,
    }
    for kind, mask, who in _nfs4_entries(acl):
        if mask & _NFS4_RIGHTS[right] and roles.get(who, kind == _DENY):
            return kind == _ALLOW
    return False


def _nfs4_entries(acl: bytes) -> Iterator[tuple[int, int, bytes]]:
    at = 4
    while at < len(acl):
        kind, flags, mask, length = _NFS4_ENTRY.unpack_from(acl, at)
        at += _NFS4_ENTRY.size
        if kind in (_ALLOW, _DENY) and not flags & _INHERIT_ONLY:
            yield kind, mask, acl[at : at + length]
        at += length + -length % 4
