"""The nesting of tuples and dicts that fields are written in, and that batches come back in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from h5prefetch.dataset.fields import Field, Leaf
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.model import arguments

Build = Callable[[Sequence[Any]], Any]


def flatten(fields: Any) -> tuple[list[Leaf], Build]:
    """The leaves in order, and a function that puts one value for each back into their places."""
    leaves: list[Leaf] = []
    build = _flatten(fields, leaves)
    if not leaves:
        raise UsageError("fields is empty; name at least one dataset")
    return leaves, build


def _flatten(node: Any, leaves: list[Leaf]) -> Build:
    if isinstance(node, str | bytes | Leaf):
        leaves.append(Field(node) if isinstance(node, str | bytes) else node)
        return itemgetter(len(leaves) - 1)
    if isinstance(node, Mapping):
        return partial(_dict, [(key, _flatten(child, leaves)) for key, child in node.items()])
    if arguments.is_list(node):
        kind = getattr(type(node), "_make", tuple if isinstance(node, tuple) else list)
        return partial(_sequence, kind, [_flatten(child, leaves) for child in node])
    raise ArgumentTypeError(
        "a field must be a dataset's name, a Field, Index(), Seed(), a Mask or an Attr, or a "
        f"tuple or dict of them, not {node!r:.200}"
    )


def _dict(children: list[tuple[Any, Build]], values: Sequence[Any]) -> dict[Any, Any]:
    return {key: child(values) for key, child in children}


def _sequence(
    kind: Callable[[Iterator[Any]], Any], children: list[Build], values: Sequence[Any]
) -> Any:
    return kind(child(values) for child in children)
