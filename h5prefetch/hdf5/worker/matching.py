"""Matches paths and patterns against the members of a file."""

import difflib
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from h5py import h5d, h5g, h5l, h5o

from h5prefetch.errors import Error, MissingDatasetError
from h5prefetch.hdf5.requests import GroupLink, Node
from h5prefetch.hdf5.worker import conventions, library
from h5prefetch.hdf5.worker.links import Links, spellings, split
from h5prefetch.model.names import ANY_DEPTH, natural_key

Defer = Callable[[Node, bytes, list[GroupLink], list[bytes]], bool]
"""Offered the members that a `*` matched, with the group, its name and the rest of the pattern.
Says whether it has taken them over."""

_NAMES_SEARCHED = 2000
_NAMES_SHOWN = 8
_PLACES_SEARCHED = 200


def matches(
    links: Links, node: Node, name: bytes, rest: list[bytes], defer: Defer | None = None
) -> Iterator[tuple[bytes, Node]]:
    """What the levels in `rest` lead to from `node`, which is called `name`."""
    if not rest:
        yield name or b"/", node
    elif (link := links.member(node, rest[0])) is not None:
        yield from through(links, node, name, [link], rest[1:], defer)
    elif rest[0] == ANY_DEPTH:
        yield from _at_any_depth(links, node, name, rest[1:] or [b"*"], defer)
    elif b"*" in rest[0]:
        fits = _matcher(rest[0])
        hits = [link for link in links.members(node) if fits(link.name)]
        if defer is None or not defer(node, name, hits, rest[1:]):
            yield from through(links, node, name, hits, rest[1:], defer)


def through(
    links: Links,
    group: Node,
    name: bytes,
    hits: list[GroupLink],
    rest: list[bytes],
    defer: Defer | None,
) -> Iterator[tuple[bytes, Node]]:
    for link in hits:
        if (child := links.follow(group, link)) is not None:
            yield from matches(links, child, join(name, link.name), rest, defer)


def _at_any_depth(
    links: Links, top: Node, name: bytes, rest: list[bytes], defer: Defer | None
) -> Iterator[tuple[bytes, Node]]:
    # With a second `**` there are several ways to one name, which must all be seen here.
    defer, seen = None if ANY_DEPTH in rest else defer, set()
    for path, found, kind in _walk(links, top, name):
        if isinstance(found, Exception):
            raise found
        for match, node in matches(links, found, path, rest, defer) if kind is h5g.GroupID else ():
            if match not in seen:
                seen.add(match)
                yield match, node


def start(pattern: bytes) -> tuple[bytes, list[bytes]]:
    """The name of the root as the pattern writes it, and the pattern's levels."""
    return b"/" if pattern.startswith(b"/") else b"", split(pattern)


def join(group: bytes, name: bytes) -> bytes:
    return group + name if group in (b"", b"/") else group + b"/" + name


def datasets(links: Links, top: Node, name: bytes) -> Iterator[tuple[bytes, Node | Exception]]:
    """Every dataset at or under `top`, and every link that fails."""
    walk = _walk(links, top, name)
    return ((name, found) for name, found, kind in walk if kind in (h5d.DatasetID, None))


def _walk(
    links: Links, top: Node, name: bytes
) -> Iterator[tuple[bytes, Node | Exception, type | None]]:
    """All that is at or under `top`, with its class. A group comes once, whatever links to it."""
    # Hard links go first, so that a group is listed under its own name.
    pending: deque[tuple[bytes, Node, GroupLink | None]] = deque([(name, top, None)])
    entered = set()
    while pending:
        name, parent, link = pending.popleft()
        try:
            node = parent if link is None else links.follow(parent, link)
            if node is None:
                continue
            kind, address = _identify(links, node)
            members = []
            if kind is h5g.GroupID:
                if (node.file, address) in entered:
                    continue
                entered.add((node.file, address))
                members = links.members(node)
        except (Error, *library.FAULTS) as error:
            yield name, error, None
            continue
        yield name, node, kind
        for member in sorted(members, key=lambda each: natural_key(each.name), reverse=True):
            add = pending.appendleft if member.kind == h5l.TYPE_HARD else pending.append
            add((join(name, member.name), node, member))


def no_match(links: Links, root: Node, pattern: bytes) -> MissingDatasetError:
    """Say why a pattern matches no dataset, and what the user may have meant."""
    file, wanted = os.fsdecode(root.opened_as), os.fsdecode(pattern)
    for name, node in matches(links, root, *start(pattern)):
        if _identify(links, node)[0] is not h5g.GroupID:
            break
        said = f"{os.fsdecode(name)!r} in {file} is a group, not a dataset; "
        if meaning := conventions.of_group(links, node, os.fsdecode(name)):
            return MissingDatasetError(said + meaning)
        inside = _names(links, node, name)
        return MissingDatasetError(
            said
            + (f"name one of its datasets: {_shown(inside)}" if inside else "it holds no datasets")
        )
    names = _names(links, *_deepest(links, root, pattern))
    names = list(dict.fromkeys(names + _names(links, root, start(pattern)[0])))
    last = wanted.rstrip("/").rpartition("/")[2].lower()
    near = [name for name in names if name.rpartition("/")[2].lower() == last][:3]
    near = list(dict.fromkeys(near + difflib.get_close_matches(wanted, names)))
    if near:
        hint = f"did you mean {' or '.join(map(repr, near))}?"
    else:
        hint = f"it has {_shown(names)}" if names else "it has no datasets at all"
    # A dataset of that very name elsewhere is the likelier aim than an attribute elsewhere.
    elsewhere = not any(name.rpartition("/")[2].lower() == last for name in near)
    if meaning := conventions.of_name(links, wanted, _places(links, root, pattern, elsewhere)):
        hint = meaning
    elif meaning := _misreading(links, root, pattern):
        hint = f"{meaning}; {hint}"
    if (
        start(pattern)[1]
        and links.member(_deepest(links, root, pattern)[0], start(pattern)[1][-1]) is not None
    ):
        hint = f"that name is a link to nothing, or a type; {hint}"
    noun = "that matches " if "*" in wanted else ""
    return MissingDatasetError(f"{file} has no dataset {noun}{wanted!r}; {hint}")


def _places(
    links: Links, root: Node, pattern: bytes, elsewhere: bool
) -> Iterator[tuple[str, Node]]:
    """Where the pattern's last word may be something other than a dataset, likeliest first."""
    node, name = _deepest(links, root, pattern)
    yield os.fsdecode(name or b"/"), node
    if not elsewhere:
        return
    seen = {name}
    for name, found in islice(datasets(links, root, b""), _PLACES_SEARCHED):
        if not isinstance(found, Node):
            continue
        group = name.rpartition(b"/")[0]
        if group not in seen and (parent := links.resolve(root, group)) is not None:
            seen.add(group)
            yield os.fsdecode(group or b"/"), parent
        yield os.fsdecode(name), found
    yield "/", root


def _misreading(links: Links, root: Node, pattern: bytes) -> str:
    """Where a pattern is written in a syntax that paths do not have."""
    node, name = _deepest(links, root, pattern)
    if _identify(links, node)[0] is h5d.DatasetID:
        members = links.files.object(node).dtype.names
        inside = f"its members are {_shown(list(members))}" if members else "select= takes a part"
        return f"{os.fsdecode(name)!r} is a dataset, not a group, and {inside}"
    if meaning := conventions.of_group(links, node, os.fsdecode(name)):
        return f"as for {os.fsdecode(name or b'/')!r}, {meaning}"
    if re.search(rb"[?\[{]", pattern):
        return "the wildcards are * within a level and ** for any levels, and select= takes a part"
    return "levels are separated by /" if b"\\" in pattern else ""


def _matcher(level: bytes) -> Callable[[bytes], object]:
    forms = []
    for spelling in spellings(level):
        first, *middle, last = map(re.escape, spelling.split(b"*"))
        # Atomic groups, since backtracking through many stars takes exponential time.
        forms.append(first + b"".join(b"(?>.*?%s)" % piece for piece in middle) + b".*" + last)
    return re.compile(b"|".join(forms), re.DOTALL).fullmatch


def _identify(links: Links, node: Node) -> tuple[type, int]:
    opened = links.files.object(node)
    return type(opened), node.address or h5o.get_info(opened).addr


def _deepest(links: Links, root: Node, pattern: bytes) -> tuple[Node, bytes]:
    """The last group that the pattern reaches."""
    top, levels = start(pattern)
    found = root, top
    for depth in range(1, len(levels)):
        reached = next(matches(links, root, top, levels[:depth]), None)
        if reached is None:
            break
        found = reached[1], reached[0]
    return found


def _names(links: Links, top: Node, name: bytes) -> list[str]:
    found = islice(datasets(links, top, name), _NAMES_SEARCHED)
    return [os.fsdecode(name) for name, node in found if isinstance(node, Node)]


def _shown(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (" and more" * (len(names) > _NAMES_SHOWN))
