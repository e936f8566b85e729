"""Decides how a dataset will be read.

It is read directly only when its raw bytes are certain to be the values that h5py would give.
"""

import math

import msgspec
from h5py import h5, h5d, h5s

from h5prefetch.chunks import filters
from h5prefetch.chunks.grid import Shape
from h5prefetch.conventions import answers
from h5prefetch.errors import UnsupportedError
from h5prefetch.hdf5.requests import Node
from h5prefetch.hdf5.worker import external, library, reads, stored_types
from h5prefetch.hdf5.worker.conventions import OpenItem
from h5prefetch.hdf5.worker.library import Id
from h5prefetch.hdf5.worker.links import Links
from h5prefetch.hdf5.worker.sources import NULL_SPACE, Sources, Virtual
from h5prefetch.hdf5.worker.stored_types import StoredType
from h5prefetch.hdf5.worker.survey import PlainBoxes, survey
from h5prefetch.model import dtypes, limits
from h5prefetch.model.layout import Layout
from h5prefetch.model.packing import Packing
from h5prefetch.model.sizes import format_size
from h5prefetch.model.variable import in_rows

_COUNTS_USER_BLOCK = h5.get_libversion() >= (1, 14, 4)

_replace = msgspec.structs.replace


def describe(links: Links, node: Node) -> Layout | None:
    """None if the node is not a dataset."""
    if (layout := _describe(links, node)) is None:
        return None
    if dtypes.decode(layout.dtype).hasobject:
        sources = Sources(Links(links.files, links.scope.fresh()))
        layout = _replace(layout, element_bytes=reads.mean_bytes(sources, node, layout.shape))
    try:
        if (item := OpenItem(links, node)).attributes:
            layout = _replace(layout, packing=answers.packing(item), notes=answers.notes(item))
    except library.FAULTS as error:
        # Only a field that unpacks has any need of them.
        fault = f"its attributes cannot be read: {error!s:.200}"
        layout = _replace(layout, packing=Packing(fault=fault))
    return layout


def _describe(links: Links, node: Node) -> Layout | None:
    dataset = links.files.object(node)
    if not isinstance(dataset, h5d.DatasetID):
        return None
    try:
        stored, user_block = stored_types.analyse(dataset), 0
        if stored.dtype.hasobject:
            file = links.files.file(node.file).get_create_plist()
            stored = stored._replace(reason=stored.reason or reads.obstacle(file, dataset))
            user_block = file.get_userblock()
        if stored.reason or (layout := _contiguous(node, dataset, stored)) is None:
            creation = dataset.get_create_plist()
            if creation.get_layout() == h5d.VIRTUAL or creation.get_external_count():
                del dataset  # See `External.read`.
                return _with_sources(links, node)
            layout = _self_contained(links, node, dataset, creation, stored)
        return _replace(layout, user_block=user_block) if user_block else layout
    except UnsupportedError as error:
        raise UnsupportedError(f"dataset {node} cannot be read: {error}") from None


def _fallback(node: Node, shape: Shape | None, stored: StoredType, why: str) -> Layout:
    if shape is None:
        raise UnsupportedError(NULL_SPACE)
    nbytes = math.prod(max(1, length) for length in shape) * stored.dtype.itemsize
    if nbytes > limits.DATASET_BYTES or max(shape, default=0) > limits.AXIS_LENGTH:
        raise UnsupportedError(
            f"it declares the shape {shape}, and the limits are "
            f"{format_size(limits.DATASET_BYTES)} and {limits.AXIS_LENGTH:,} along an axis; "
            "resize it to what has been written"
        )
    return Layout(
        node.file,
        node.path,
        shape + stored.axes,
        stored.code,
        "fallback",
        depends=node.links,
        reason=why,
        address=node.address,
    )


def _contiguous(node: Node, dataset: Id, stored: StoredType) -> Layout | None:
    """The commonest case, which needs no look at the creation properties."""
    offset = dataset.get_offset()
    if offset is None or (shape := dataset.shape) is None:
        return None
    nbytes = math.prod(shape + stored.axes) * in_rows(stored.element).itemsize
    # After a user block, data that was never written has an offset too, but no size.
    if not 0 < nbytes <= dataset.get_storage_size():
        return None
    return _replace(_fallback(node, shape, stored, ""), storage="contiguous", offset=offset)


def _self_contained(
    links: Links, node: Node, dataset: Id, creation: Id, stored: StoredType
) -> Layout:
    kind = creation.get_layout()
    if kind != h5d.CHUNKED:
        why = "it is stored in its header" if kind == h5d.COMPACT else "it was never written"
        return _fallback(node, dataset.shape, stored, stored.reason or why)
    layout = _replace(
        _fallback(node, dataset.shape, stored, stored.reason),
        chunks=creation.get_chunk() + stored.axes,
        filters=library.filters(creation),
    )
    if why := stored.reason or _chunk_obstacle(links, layout, dataset, creation):
        return _replace(layout, reason=why)
    fill = b"" if stored.dtype.hasobject else _fill(dataset, creation)
    return _filled(_replace(layout, storage="chunked"), stored, fill)


def _filled(layout: Layout, stored: StoredType, fill: bytes) -> Layout:
    element = fill[: stored.element.itemsize]
    if fill != element * math.prod(stored.axes):
        return _replace(layout, storage="fallback", reason="its fill value is an array", boxes=())
    return _replace(layout, fill=element)


def _chunk_obstacle(links: Links, layout: Layout, dataset: Id, creation: Id) -> str:
    """Why the chunks cannot be read directly. Empty if they can."""
    for stage in layout.filters:
        # HDF5 leaves the filters of references without parameters, and skips those that need any.
        skipped = not stage.parameters and dtypes.decode(layout.dtype).hasobject
        if not (skipped or filters.is_direct(stage)):
            return f"only HDF5 can undo its filter {stage.id} ({stage.name or 'unnamed'})"
    if layout.filters and library.has_unfiltered_edges(creation):
        return "its edge chunks skip the filters"
    if not hasattr(dataset, "chunk_iter"):
        return "this version of HDF5 cannot list chunks quickly"
    if library.has_extensible_index(dataset):
        limits = dataset.get_space().get_simple_extent_dims(True)
        if limits[0] != h5s.UNLIMITED:
            return "HDF5 misplaces the chunks of a dataset that grows along a later axis"
    if not _COUNTS_USER_BLOCK and links.files.file(layout.file).get_create_plist().get_userblock():
        return "this version of HDF5 misplaces chunks after a user block"
    return ""


def _fill(dataset: Id, creation: Id) -> bytes:
    """What h5py gives for an element that was never written. Empty for zeros."""
    if (
        creation.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED
        or creation.get_fill_time() == h5d.FILL_TIME_NEVER
    ):
        return b""
    fill = library.fill_value(creation, dataset.get_type())
    return fill if any(fill) else b""


def _with_sources(links: Links, node: Node) -> Layout:
    """Describe a dataset that needs other files."""
    scope = links.scope.fresh()
    inner = Links(links.files, scope)
    sources = Sources(inner)
    dataset = sources.open(node)
    layout = _fallback(node, dataset.shape, dataset.type, "its values are in external files")
    is_plain = not (dataset.type.reason or dataset.type.dtype.hasobject) and all(
        dataset.shape or [0]
    )
    if isinstance(dataset, Virtual):
        layout = _virtual(inner, sources, dataset, layout)
    elif is_plain and (boxes := external.boxes(dataset.raw_files, layout)):
        layout = _replace(layout, storage="virtual", reason="", boxes=boxes)
    links.scope.use(*scope.stamps)
    links.scope.settled &= scope.settled
    return _replace(
        layout,
        depends=tuple(stamp for stamp in scope.stamps if stamp != node.file),
        opened_as=b"" if node.opened_as == node.file.path else node.opened_as,
        cwd=scope.cwd if scope.used_cwd else b"",
    )


def _virtual(links: Links, sources: Sources, dataset: Virtual, layout: Layout) -> Layout:
    stored, plain = dataset.type, PlainBoxes(dataset, lambda source: _describe(links, source))
    block, whole = survey(sources, dataset, plain)
    layout = _replace(layout, chunks=None if block is None else block + stored.axes)
    if why := plain.obstacle(layout.chunks) if whole else "a source is missing":
        return _replace(layout, reason=f"it is a virtual dataset, and {why}")
    layout = _replace(layout, storage="virtual", reason="", boxes=tuple(plain.boxes))
    fill = b"" if stored.dtype.hasobject else dataset.fill_value(stored.memory)
    return _filled(layout, stored, fill)
