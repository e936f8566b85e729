"""pandas frames, whose columns of one type are stored together."""

import pickletools
import re

from h5prefetch.conventions.meaning import Item, text

_MOST_BLOCKS = 64


def hint(frame: Item, name: str, column: str | None) -> str:
    """Where one column lies, if the frame has it. With None, where the first few do."""
    if "pandas_type" not in frame.attributes:
        return ""
    columns = _table_columns(frame, name) or _fixed_columns(frame, name)
    if column is not None:
        if column not in columns:
            return ""
        return f"{column!r} is a column of the pandas frame {name!r}; {columns[column]}"
    if not columns:
        if frame.member("values") is not None:
            return f"it is a pandas series; read '{name}/values'"
        return "it is a pandas object; load it with pandas.read_hdf, and write it with h5py"
    shown = "; ".join(f"for {each!r}, {columns[each]}" for each in list(columns)[:4])
    return f"it is a pandas frame, whose columns are stored together: {shown}"


def _fixed_columns(frame: Item, name: str) -> dict[str, str]:
    columns = {}
    for block in range(_MOST_BLOCKS):
        items, values = (frame.member(f"block{block}_{each}") for each in ("items", "values"))
        if items is None or values is None or items.dtype.hasobject:
            break
        for position, item in enumerate(items.values()):
            way = f"use Field('{name}/block{block}_values', select={position})"
            if values.dtype.hasobject:
                way = "pandas has pickled it, so load it with pandas.read_hdf and write it anew"
            columns[text(item)] = way
    return columns


def _table_columns(frame: Item, name: str) -> dict[str, str]:
    if (table := frame.member("table")) is None or table.shape is None:
        return {}
    columns = {}
    for member in table.dtype.names or ():
        way = f"use Field('{name}/table', member={member!r}"
        if not member.startswith("values_block_"):
            columns[member] = f"{way})"
            continue
        # The names are a pickled list, which is taken apart and never run.
        steps = pickletools.genops(bytes(table.attributes[f"{member}_kind"]))
        items = (item for step, item, _ in steps if re.search("UNICODE|STRING|INT", step.name))
        columns |= {str(item): f"{way}, select={at})" for at, item in enumerate(items)}
    return columns
