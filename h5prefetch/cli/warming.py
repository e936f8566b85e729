"""Fills a file of the disk cache in this process, exactly as a daemon would."""

import contextlib
import os
from functools import partial
from itertools import pairwise

import numpy as np

from h5prefetch.daemon import checks
from h5prefetch.daemon.config import Config
from h5prefetch.daemon.disk_cache import open_table
from h5prefetch.daemon.disk_choice import SET_SIZE, choose
from h5prefetch.dataset.fields import Field
from h5prefetch.dataset.files import as_paths, expand, working_directory
from h5prefetch.errors import ConfigError, WriteError
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.hdf5.pool import WorkerPool
from h5prefetch.model import dtypes
from h5prefetch.model.arrays import Array, offsets, ranges, run_edges
from h5prefetch.model.progress import ProgressBar
from h5prefetch.model.selection import View
from h5prefetch.model.sizes import format_size
from h5prefetch.model.status import Tally
from h5prefetch.planner import tuning
from h5prefetch.planner.cache import Cache
from h5prefetch.planner.disk import SAVED, UNSAVED, DiskTable, can_keep, digests
from h5prefetch.planner.extents import PAGE
from h5prefetch.planner.table import Table
from h5prefetch.storage.cache_folder import CacheFolder
from h5prefetch.storage.posix_reader import PosixReader
from h5prefetch.storage.remote import current
from h5prefetch.storage.remote.extents import Extents
from h5prefetch.storage.remote.files import WithRemote, in_this_process
from h5prefetch.storage.remote.names import Given
from h5prefetch.transfer.decoder import Decoder
from h5prefetch.transfer.saving import Saver
from h5prefetch.transfer.sharing import take_turns
from h5prefetch.transfer.store import Store


def warm(
    config: Config,
    files: list[str],
    path: str,
    axes: tuple[int, ...],
    dtype: str | None,
    options: Given,
) -> str:
    """Returns what came of it, for the user."""
    choice = choose(config)
    if choice.off:
        raise ConfigError(f"there is no disk cache: {choice.off}")
    names, storage = expand(as_paths(files), working_directory(), options)
    folder = CacheFolder(choice.folder, True, choice.limit)
    with (
        in_this_process(storage, Extents(folder=folder)),
        contextlib.closing(WorkerPool(config.threads)) as workers,
        contextlib.closing(WithRemote(PosixReader(64))) as reader,
    ):
        table = _table(Catalog(workers), names, Field(path, axis=axes, dtype=dtype))
        if not can_keep(table):
            return f"{path!r} gains nothing from a disk cache, so nothing was written."
        try:
            disk = open_table(folder, table, *digests(table), tuning.DISK_BUFFER_BYTES)
        except OSError as error:
            raise WriteError(f"cannot write to {folder.path}: {error}; check that disk") from None
        if disk is None:
            raise ConfigError(f"{format_size(folder.limit)} holds none of it; raise {SET_SIZE}")
        if disk.file.path is None:
            raise WriteError("a running job is saving this data already; let that one finish it")
        _fill(table, disk, Store(workers, reader, config.threads), config.threads)
    size = format_size(disk.layout.nbytes)
    if disk.is_whole:
        return f"{folder.path} holds all {size} of {path!r}."
    share = disk.saved / len(disk.states)
    return f"{folder.path} holds {share:.0%} of the {size} of {path!r}. For more, raise {SET_SIZE}."


def _table(catalog: Catalog, files: tuple[bytes, ...], field: Field) -> Table:
    matches = catalog.describe(files, field.patterns, working_directory())
    layouts = [match.layout for match in matches]
    dtype = field.dtype or dtypes.native(dtypes.decode(layouts[0].dtype))
    view = View(field.axes, field.select, dtypes.encode(dtype))
    checks.check_rows(layouts, view)
    table = Table(layouts, view)
    checks.check_table(table)
    Cache(PAGE).register([table])  # This numbers its units.
    return table


def _fill(table: Table, disk: DiskTable, store: Store, threads: int) -> None:
    def save(units: Array) -> None:
        decoder, saver = Decoder(store, disk.pass_bytes, Tally()), Saver(table, disk, Tally())
        with np.errstate(all="ignore"):
            take_turns([decoder.visiting(table, units, [], saver)])
        for error in decoder.errors.values():
            raise error
        _check(saver, disk)

    def arrange(group: tuple[int, int]) -> None:
        saver = Saver(table, disk, Tally())
        saver.arrange([group])
        _check(saver, disk)

    bands = np.flatnonzero(disk.states == UNSAVED)
    parts = disk.layout.part_of_band(bands)
    counts = table.band_units[parts]
    heads = table.first_unit[parts] + (bands - disk.layout.first_band[parts]) * counts
    done = offsets(counts * table.unit_bytes[parts])
    edges = run_edges(done[:-1] // (4 * threads * tuning.UNIT_BYTES)).tolist()
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(contextlib.closing(ProgressBar("h5prefetch: MiB decoded")))
        pool = current.thread_pool(2 * threads, "h5prefetch-warm")
        stack.callback(partial(pool.shutdown, cancel_futures=True))
        for a, b in pairwise(edges):
            units = np.sort(ranges(heads[a:b], counts[a:b]))
            list(pool.map(save, np.array_split(units, min(len(units), 4 * threads))))
            list(pool.map(arrange, disk.groups(table, bands[a:b])[0]))
            disk.settle(bands[a:b], SAVED)
            bar.update(int(done[b]) >> 20, int(done[-1]) >> 20)


def _check(saver: Saver, disk: DiskTable) -> None:
    if saver.fault:
        folder = os.path.dirname(disk.file.path)
        raise WriteError(f"cannot write to {folder}: {saver.fault}; check that disk's free space")
