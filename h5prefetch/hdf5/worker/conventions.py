"""Explains names that are no dataset, but that the library which wrote the file shows as one."""

import contextlib
import os
import pickletools
import re
from collections.abc import Iterable
from typing import Any

import h5py
from h5py import h5d

from h5prefetch.errors import Error
from h5prefetch.hdf5.requests import Node
from h5prefetch.hdf5.worker import library
from h5prefetch.hdf5.worker.links import Links

_FAULTS = (Error, *library.FAULTS)
"""A hint is never worth another error."""
_MOST_COLUMNS = 1 << 16
_MOST_BLOCKS = 64


def of_group(links: Links, node: Node, name: str) -> str:
    """What a group stands for, and how to read it. Empty for an ordinary one."""
    with contextlib.suppress(*_FAULTS):
        attributes, prefix = _attributes(links, node), name.rstrip("/")

        def has(*members: bytes) -> bool:
            return all(links.member(node, member) is not None for member in members)

        if "pandas_type" in attributes:
            return _pandas(links, node, prefix, None)
        if has(b"data", b"indices", b"indptr"):
            form = _text(attributes.get("encoding-type") or attributes.get("h5sparse_format", ""))
            turn = ". It is stored by column, so convert it to CSR first" * form.startswith("csc")
            return (
                f"it is a sparse matrix{form and f' ({form})'}, as AnnData stores one; read "
                f"Field('{prefix}/data', offsets='{prefix}/indptr'), and '{prefix}/indices' "
                f'likewise, as the recipe "Sparse rows" does{turn}'
            )
        if "MATLAB_sparse" in attributes:
            return "it is a MATLAB sparse matrix; read 'data' and 'ir' with offsets= naming 'jc'"
        if has(b"codes", b"categories"):
            return (
                f"it is a categorical column; read '{prefix}/codes', which are positions in "
                f"'{prefix}/categories'"
            )
        if _text(attributes.get("encoding-type", "")).startswith("nullable"):
            return f"it is a nullable column; read '{prefix}/values' and '{prefix}/mask'"
    return ""


def of_name(links: Links, wanted: str, places: Iterable[tuple[str, Node]]) -> str:
    """What the last word of `wanted` is in the first of `places` that has it."""
    level = wanted.rstrip("/").rpartition("/")[2]
    # People also write `table.x`, `table['x']` and `images@scale`.
    words = [level, re.split(r"[.@:\[]", level)[-1].strip("]'\"")]
    with contextlib.suppress(*_FAULTS):
        for name, node in places:
            for word in filter(None, dict.fromkeys(words)):
                with contextlib.suppress(*_FAULTS):
                    if hint := _within(links, node, name, word):
                        return hint
    return ""


def _within(links: Links, node: Node, name: str, word: str) -> str:
    opened, attributes = links.files.object(node), _attributes(links, node)
    if isinstance(opened, h5d.DatasetID):
        if word in (opened.dtype.names or ()):
            return (
                f"{word!r} is a member of the compound dataset {name!r}; read it with "
                f"Field({name!r}, member={word!r})"
            )
    elif "pandas_type" in attributes and (hint := _pandas(links, node, name.rstrip("/"), word)):
        return hint
    if word in attributes:
        return f"{word!r} is an attribute of {name!r}; read it with Attr({name!r}, {word!r})"
    return ""


def _pandas(links: Links, node: Node, name: str, column: str | None) -> str:
    """Where one column lies, if the frame has it. With None, where the first few do."""
    columns = _table_columns(links, node, name) or _fixed_columns(links, node, name)
    if column is not None:
        if column not in columns:
            return ""
        return f"{column!r} is a column of the pandas frame {name!r}; {columns[column]}"
    if not columns:
        if links.member(node, b"values") is not None:
            return f"it is a pandas series; read '{name}/values'"
        return "it is a pandas object; load it with pandas.read_hdf, and write it with h5py"
    shown = "; ".join(f"for {each!r}, {columns[each]}" for each in list(columns)[:4])
    return f"it is a pandas frame, whose columns are stored together: {shown}"


def _fixed_columns(links: Links, node: Node, name: str) -> dict[str, str]:
    columns = {}
    for block in range(_MOST_BLOCKS):
        items = _small(links, node, b"block%d_items" % block)
        values = _dataset(links, node, b"block%d_values" % block)
        if items is None or values is None:
            break
        for position, item in enumerate(items):
            way = f"use Field('{name}/block{block}_values', select={position})"
            if values.dtype.hasobject:
                way = "pandas has pickled it, so load it with pandas.read_hdf and write it anew"
            columns[_text(item)] = way
    return columns


def _table_columns(links: Links, node: Node, name: str) -> dict[str, str]:
    if (table := _dataset(links, node, b"table")) is None:
        return {}
    columns = {}
    for member in table.dtype.names or ():
        way = f"use Field('{name}/table', member={member!r}"
        if not member.startswith("values_block_"):
            columns[member] = f"{way})"
            continue
        # The names are a pickled list, which is taken apart and never run.
        steps = pickletools.genops(bytes(table.attrs[f"{member}_kind"]))
        items = (item for step, item, _ in steps if re.search("UNICODE|STRING|INT", step.name))
        columns |= {str(item): f"{way}, select={at})" for at, item in enumerate(items)}
    return columns


def _dataset(links: Links, group: Node, name: bytes) -> Any:
    node = links.resolve(group, name)
    opened = None if node is None else links.files.object(node)
    return h5py.Dataset(opened) if isinstance(opened, h5d.DatasetID) else None


def _small(links: Links, group: Node, name: bytes) -> Any:
    """The values of a short list. None where HDF5 would open other files to read it."""
    dataset = _dataset(links, group, name)
    if dataset is None or dataset.is_virtual or dataset.external or dataset.dtype.hasobject:
        return None
    return dataset[()] if dataset.ndim == 1 and dataset.nbytes <= 64 * _MOST_COLUMNS else None


def _attributes(links: Links, node: Node) -> Any:
    return h5py.AttributeManager(h5py.HLObject(links.files.object(node)))


def _text(value: Any) -> str:
    return os.fsdecode(value) if isinstance(value, bytes) else str(value)
