"""Who may connect, and whose rights each client has."""

import grp
import os
import pwd
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

from h5prefetch.errors import AccessError, ConfigError
from h5prefetch.storage.rights import User

_SO_PEERGROUPS = 59
_MOST_GROUPS = 256
_ACL_OWNER, _ACL_OWN_GROUP, _ACL_GROUP, _ACL_MASK, _ACL_OTHERS = 0x01, 0x04, 0x08, 0x10, 0x20


class Credentials(NamedTuple):
    """As the kernel reports them. The pid is 0 for a process in a namespace that we cannot see."""

    pid: int
    uid: int
    groups: frozenset[int]

    @classmethod
    def of(cls, connection: socket.socket) -> "Credentials":
        packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, gid = struct.unpack("iII", packed)
        try:
            packed = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 4 * _MOST_GROUPS)
            groups = list(memoryview(packed).cast("I"))
        except OSError:
            groups = _listed_groups(uid, gid)
        return cls(pid, uid, frozenset([gid, *groups]))

    @property
    def guest(self) -> User | None:
        """None for root and our own user, who could read all that we can."""
        return None if self.uid in (os.geteuid(), 0) else User(self.uid, self.groups)


class Access:
    def __init__(self, allow_groups: Iterable[str]) -> None:
        self._names = list(allow_groups)
        self._groups = set(map(_group_id, self._names))

    @property
    def shared(self) -> bool:
        return bool(self._groups)

    def open_to_groups(self, path: str) -> None:
        """Let the groups reach a socket of ours."""
        entries = [
            (_ACL_OWNER, 6, -1),
            (_ACL_OWN_GROUP, 0, -1),
            *((_ACL_GROUP, 6, group) for group in sorted(self._groups)),
            (_ACL_MASK, 6, -1),
            (_ACL_OTHERS, 0, -1),
        ]
        packed = (struct.pack("<HHI", tag, mode, who & 0xFFFFFFFF) for tag, mode, who in entries)
        try:
            os.setxattr(path, "system.posix_acl_access", struct.pack("<I", 2) + b"".join(packed))
        except OSError:
            os.chmod(path, 0o666)  # No ACLs here. A stranger still gets no token.

    def check(self, peer: Credentials) -> None:
        if peer.guest is None or peer.groups & self._groups:
            return
        remedy = "add one of your groups to [server] allow_groups"
        if self._names:
            remedy = f"join one of the groups {', '.join(self._names)}"
        raise AccessError(
            f"this daemon belongs to user {os.geteuid()} and does not serve user {peer.uid}; "
            f"{remedy}, or run a daemon of your own"
        )


def _group_id(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise ConfigError(
            f"[server] allow_groups names {name!r}, and this machine has no such group; "
            f"create it with `groupadd {name}`, or correct the name"
        ) from None


def _listed_groups(uid: int, gid: int) -> list[int]:
    try:
        return os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
    except KeyError:
        return []
