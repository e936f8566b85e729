"""Follows links one step at a time.

HDF5 is never given a path with a link in it, since it would open other files with no regard for
the roots or for the client's directory.
"""

import os
import posixpath
import unicodedata

from h5py import h5, h5g, h5l

from h5prefetch.hdf5.gate import Scope
from h5prefetch.hdf5.requests import GroupLink, Node
from h5prefetch.hdf5.worker.files import ROOT, Files
from h5prefetch.hdf5.worker.library import Id

_MAX_HOPS = 16  # As in HDF5.
_LOOKUPS_BEFORE_LISTING = 64
_MAX_LISTINGS = 4


def split(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name not in (b"", b".")]


def spellings(name: bytes) -> list[bytes]:
    """The name, and the other ways in which a file may store what the user typed."""
    if name.isascii():
        return [name]
    try:
        text = name.decode()
    except UnicodeDecodeError:
        return [name]
    composed = unicodedata.normalize("NFC", text)
    forms = [name, composed.encode(), unicodedata.normalize("NFD", text).encode()]
    if max(composed) <= "\xff":
        forms.append(composed.encode("latin-1"))
    return list(dict.fromkeys(forms))


class Links:
    """Finds the members of groups, for one request."""

    def __init__(self, files: Files, scope: Scope) -> None:
        self.files = files
        self.scope = scope
        self._lookups: dict[Node, int] = {}
        self._listings: dict[Node, dict[bytes, GroupLink]] = {}
        self._hops = 0

    def members(self, group: Node) -> list[GroupLink]:
        """Nothing, for what is not a group."""
        if (small := self._small(group)) is not None:
            return [GroupLink(name, h5l.TYPE_HARD, address) for name, address in small.items()]
        links: list[GroupLink] = []
        if (opened := self._group(group)) is not None:
            opened.links.iterate(
                lambda name, info: links.append(GroupLink(name, info.type, info.u)),
                info=True,
                order=h5.ITER_NATIVE,
            )
        return links

    def member(self, group: Node, name: bytes) -> GroupLink | None:
        if (small := self._small(group)) is not None:
            for spelling in spellings(name):
                if spelling in small:
                    return GroupLink(spelling, h5l.TYPE_HARD, small[spelling])
            return None
        listing = self._listing(group)
        opened = self._group(group) if listing is None else None
        for spelling in spellings(name):
            if listing is not None and spelling in listing:
                return listing[spelling]
            if opened is not None and b"\0" not in spelling and opened.links.exists(spelling):
                info = opened.links.get_info(spelling)
                return GroupLink(spelling, info.type, info.u)
        return None

    def follow(self, group: Node, link: GroupLink) -> Node | None:
        """What a link leads to. None if it dangles or loops; a missing file is an error."""
        self._hops = 0
        return self._follow(group, link)

    def resolve(self, start: Node, path: bytes) -> Node | None:
        self._hops = 0
        return self._resolve(start, path)

    def _follow(self, group: Node, link: GroupLink) -> Node | None:
        if link.kind == h5l.TYPE_HARD:
            path = group.path.rstrip(b"/") + b"/" + link.name
            node = Node(group.file, group.opened_as, path, link.address, group.links)
            return self.scope.reach(node)
        self._hops += 1
        if self._hops > _MAX_HOPS or link.kind not in (h5l.TYPE_SOFT, h5l.TYPE_EXTERNAL):
            return None
        opened = self.files.object(group)  # `links` does not keep it open.
        target = opened.links.get_val(link.name)
        if link.kind == h5l.TYPE_SOFT:
            return self._resolve(group, target)
        name, path = map(os.fsencode, target)
        origin = Node(group.file, group.opened_as, posixpath.join(group.path, link.name), ROOT)
        file, opened_as = self.scope.locate(name, origin, b"HDF5_EXT_PREFIX")
        return self._resolve(Node(file, opened_as, b"/", ROOT, (*group.links, group.file)), path)

    def _resolve(self, node: Node, path: bytes) -> Node | None:
        if path.startswith(b"/"):
            node = Node(node.file, node.opened_as, b"/", ROOT, node.links)
        for name in split(path):
            link = self.member(node, name)
            if link is None or (child := self._follow(node, link)) is None:
                return None
            node = child
        return node

    def _small(self, group: Node) -> dict[bytes, int] | None:
        if (headers := self.files.headers(group.file)) is None:
            return None
        return headers.members(headers.root if group.address == ROOT else group.address)

    def _group(self, node: Node) -> Id | None:
        # A file's identifier stands for its root group, and is open already.
        opened = self.files.file(node.file) if node.address == ROOT else self.files.object(node)
        return opened if isinstance(opened, h5g.GroupID) else None

    def _listing(self, group: Node) -> dict[bytes, GroupLink] | None:
        """The members of a group that is asked often.

        Each lookup by name loads all of an old-style group's names, which would be quadratic.
        """
        if group in self._listings:
            return self._listings[group]
        if len(self._lookups) > 4096:
            self._lookups.clear()
        self._lookups[group] = self._lookups.get(group, 0) + 1
        if self._lookups[group] < _LOOKUPS_BEFORE_LISTING:
            return None
        if len(self._listings) == _MAX_LISTINGS:
            self._listings.clear()
            self._lookups.clear()
        listing = self._listings[group] = {link.name: link for link in self.members(group)}
        return listing
