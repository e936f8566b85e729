"""AnnData: groups that stand for sparse matrices and columns, and the axes `obs` and `var`."""

import re
from functools import partial

import numpy as np

from h5prefetch.conventions.meaning import Axis, Coordinate, Item, name_of, parent, said

LINKS = ("encoding-type", "categories")
VALUES, COLUMNS, OFFSETS = "data", "indices", "indptr"
"""The members of a sparse matrix."""
CODES, UNMASKED = "codes", "values"
VALUE_MEMBERS = VALUES, CODES, UNMASKED

_ELEMENT = re.compile(
    r"(?P<root>(?:/[^/]+)*?)/(?:(?P<matrix>X|layers/[^/]+)|(?P<axis>obs|var)(?:[mp]|)/.+)"
)
_MAY_BELONG = re.compile(rb"(?:^|/)(?:X|layers/[^/]+|indices|codes|values)$")


def may_belong(path: bytes, has_offsets: bool) -> bool:
    """Whether a dataset with no attributes could be part of an element, by its name."""
    return bool(_MAY_BELONG.search(path)) or (has_offsets and path.endswith(b"/data"))


def values_member(group: Item | None) -> str:
    """The dataset that holds the values of a group which stands for an array. Empty for others."""
    if group is None or group.shape is not None:
        return ""
    if sparse_form(group):
        return VALUES
    if said(group, "encoding-type").startswith("nullable"):
        return UNMASKED
    return CODES if group.member(CODES) and group.member("categories") else ""


def sparse_form(group: Item) -> str:
    """ "csr", "csc" or nothing."""
    form = (said(group, "encoding-type") or said(group, "h5sparse_format")).removesuffix("_matrix")
    return form if form in ("csr", "csc") else ""


def matrix_shape(group: Item) -> tuple[int, int] | None:
    shape = np.ravel(group.attributes.get("shape", group.attributes.get("h5sparse_shape", ())))
    is_shape = len(shape) == 2 and shape.dtype.kind in "iu" and shape.min() >= 0
    return (int(shape[0]), int(shape[1])) if is_shape else None


def owner(item: Item) -> Item | None:
    """The group that stands for an array, if this dataset is one of its members."""
    group = parent(item) if name_of(item) in (*VALUE_MEMBERS, COLUMNS) else None
    return group if values_member(group) else None


def categories(element: Item) -> Axis | None:
    """Before version 0.8, codes were a dataset with a reference to their categories."""
    found = element.referent("categories") if element.shape else element.member("categories")
    return None if found is None else Axis(("category",), partial(_labels, found))


def masked(group: Item) -> int:
    mask = group.member("mask")
    return int(np.count_nonzero(mask.values())) if mask and mask.shape else 0


def axes(element: Item) -> list[Axis]:
    """Cells have names too, but each file has its own, and no field needs them."""
    if not (found := _ELEMENT.fullmatch(element.path)):
        return []
    root = found["root"]
    genes = element.member(f"{root}/var")
    marked = any(name in element.attributes for name in ("encoding-type", "h5sparse_format"))
    index = genes and _index(genes)
    if not (index or marked):
        return []
    obs, var = Axis(("obs",)), Axis(("var",), partial(_labels, index) if index else None)
    return [obs, var] if found["matrix"] else [obs if found["axis"] == "obs" else var]


def frame_of(matrix: bytes) -> bytes:
    """The path of the frame that names a matrix's columns."""
    return re.sub(rb"(?:X|layers/[^/]+)$", b"var", matrix)


def hint(group: Item, name: str) -> str:
    """How to read a group that was taken for a dataset."""
    kinds = {VALUES: "sparse matrix", CODES: "categorical column", UNMASKED: "nullable column"}
    if member := values_member(group):
        return (
            f"it is a {kinds[member]}, which Field({name!r}) reads in a Dataset; where other "
            "parts are stored otherwise, give those a Dataset of their own, and concat both"
        )
    if all(map(group.member, (VALUES, COLUMNS, OFFSETS))):
        return (
            f"it is a sparse matrix that does not say whether by row or by column; read "
            f"Field('{name}/{VALUES}', offsets='{name}/{OFFSETS}'), and '{name}/{COLUMNS}' likewise"
        )
    return ""


def _index(frame: Item) -> Item | None:
    if frame.shape is not None:  # Before version 0.7, a frame was a table.
        return frame if "index" in (frame.dtype.names or ()) else None
    return frame.member(name) if (name := said(frame, "_index")) else None


def _labels(column: Item) -> Coordinate:
    member = values_member(column)
    stored = (column.member(member) or column) if member else column
    values = stored.values()
    if values.dtype.names:
        values = values["index"]
    if member == CODES and (names := column.member("categories")):
        values = _labels(names).labels.take(values, mode="clip")
    return Coordinate(values.astype(bytes) if values.dtype.hasobject else values)
