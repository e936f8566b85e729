"""Damaged and changing files, as a loop meets them."""

import os
import re

import h5py
import numpy as np
import pytest
from daemons import FALLBACK, id_file, write

from h5prefetch import Dataset, Error, Field, Loader

ROWS, BAD = 400, 250
CHUNKS = {"chunks": (10, 8)}


def wrong_checksum(file):
    id_file(file, ROWS, fletcher32=True, **CHUNKS)
    _rewrite_chunk(file, lambda raw: bytes([raw[0] ^ 1]) + raw[1:])


def wrong_length(file):
    with h5py.File(id_file(file, 5, compression="gzip", chunks=(5, 8))) as handle:
        _, short = handle["x"].id.read_direct_chunk((0, 0))
    id_file(file, ROWS, compression="gzip", **CHUNKS)
    _rewrite_chunk(file, lambda _: short)


def damage_in_the_fallback(file):
    id_file(file, ROWS, fletcher32=True, **FALLBACK, **CHUNKS)
    _rewrite_chunk(file, lambda raw: raw[:9])


def missing_plugin(file):
    with h5py.File(file, "w") as handle:
        x = handle.create_dataset(
            "x", (ROWS, 8), "i4", compression=399, allow_unknown_filter=True, **CHUNKS
        )
        for row in range(0, ROWS, 10):
            raw = np.arange(row, row + 10, dtype="i4").repeat(8).tobytes()
            x.id.write_direct_chunk((row, 0), raw, filter_mask=row != BAD)


def missing_source(file):
    layout = h5py.VirtualLayout((ROWS, 8), "i4")
    for start, stop in (0, BAD), (BAD, BAD + 10), (BAD + 10, ROWS):
        source = id_file(file.with_name(f"{start}.h5"), stop - start, first=start)
        layout[start:stop] = h5py.VirtualSource(source, "x", (stop - start, 8))
    with h5py.File(file, "w") as handle:
        handle.create_virtual_dataset("x", layout)
    file.with_name(f"{BAD}.h5").unlink()


def truncation(file):
    """The last chunk on disk is cut short, and the superblock's end of file moved to match."""
    with h5py.File(file, "w") as handle:
        x = handle.create_dataset("x", (ROWS, 8), "i4", **CHUNKS)
        for row in sorted(range(ROWS), key=lambda row: row // 10 == BAD // 10):
            x[row] = row
            handle.flush()
        end = x.id.get_chunk_info_by_coord((BAD, 0)).byte_offset + 5
    with open(file, "r+b") as raw:
        raw.truncate(end)
        raw.seek(40)
        raw.write(end.to_bytes(8, "little"))


def _rewrite_chunk(file, change):
    with h5py.File(file, "a") as handle:
        mask, raw = handle["x"].id.read_direct_chunk((BAD, 0))
        handle["x"].id.write_direct_chunk((BAD, 0), change(raw), mask)


@pytest.mark.parametrize(
    "harm",
    [
        wrong_checksum,
        wrong_length,
        damage_in_the_fallback,
        missing_plugin,
        missing_source,
        truncation,
    ],
)
def test_damage_raises_at_its_batch_and_spares_other_loops(socket, file, harm):
    harm(file)
    data = Dataset(file, "x", socket=socket)
    good = np.setdiff1d(np.arange(ROWS), np.arange(BAD, BAD + 10))
    order = np.insert(np.random.default_rng(0).permutation(good), 301, BAD + 3)
    with Loader(data, 2, sampler=order) as loader, Loader(data, 2, sampler=good) as other:
        batches, others = iter(loader), iter(other)
        first = next(others)
        assert [row[0] for _ in range(150) for row in next(batches)] == order[:300].tolist()
        with pytest.raises(Error, match=rf"chunk at \({BAD}, 0\) of dataset '/x' of {file}"):
            next(batches)
        assert np.concatenate([first, *others])[:, 0].tolist() == good.tolist()
    with pytest.raises(Error, match="chunk"):
        data[BAD]
    assert data[BAD - 1][0] == BAD - 1


@pytest.mark.parametrize(
    "options",
    [
        {"window": [-2, 0], "edge": "zero"},
        {"boxes": lambda samples, _: (0, samples - 2, samples + 1), "edge": "repeat"},
    ],
    ids=["window", "boxes"],
)
def test_damage_under_a_window_or_a_box_waits_for_the_first_batch_to_touch_it(
    socket, file, options
):
    wrong_checksum(file)
    with Loader(Dataset(file, ("y", Field("x", **options)), socket=socket), 5) as loader:
        batches = iter(loader)
        assert [next(batches)[0][0] for _ in range(BAD // 5)] == list(range(0, BAD, 5))
        with pytest.raises(OSError, match="checksum"):
            next(batches)


def test_a_file_that_was_cut_short_is_named(daemon, file):
    os.truncate(id_file(file, ROWS), 4000)
    with pytest.raises(OSError, match=f"'x'.*{file} is truncated"):
        Dataset(file, "x")


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, FALLBACK], ids=str)
def test_a_file_that_changed_between_loaders_is_read_anew(daemon, file, options):
    def epoch(data):
        with Loader(data, 8) as loader:
            return np.concatenate(list(loader))[:, 0].tolist()

    id_file(file, 20, **options)
    used, unused, indexed = (Dataset(file, "x") for _ in range(3))
    assert epoch(used) == indexed[:][:, 0].tolist() == list(range(20))
    id_file(file, 30, first=100, **options)
    for data in (used, unused, Dataset(file, "x")):
        assert epoch(data) == list(range(100, 130))
    assert indexed[3][0] == 103
    assert len(used) == len(indexed) == 30


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 8192), "compression": "lzf"}], ids=str)
@pytest.mark.parametrize("change", ["overwrite", "replace", "truncate"])
def test_a_file_that_changes_under_a_loop_raises_and_never_mixes(
    tight_daemon, file, options, change
):
    id_file(file, 256, width=8192, **options)
    with Loader(Dataset(file, "x", socket=tight_daemon.socket), 2) as loader:
        batches = iter(loader)
        seen = next(batches)[:, -1].tolist()
        if change == "overwrite":
            with h5py.File(file, "a") as handle:
                handle["x"][:] = -1
        elif change == "replace":
            os.replace(id_file(file.with_name("new.h5"), 256, 8192, -256, **options), file)
        else:
            os.truncate(file, 4096)
        with pytest.raises(OSError, match=f"{file}.* changed"):
            seen.extend(row[-1] for batch in batches for row in batch)
    assert seen == list(range(len(seen)))


def test_a_cached_file_that_changes_between_a_loaders_epochs_is_never_stale(daemon, file):
    with Loader(Dataset(id_file(file, 20, compression="gzip"), "x"), 4) as loader:
        list(loader)
        id_file(file, 20, first=100, compression="gzip")
        with pytest.raises(OSError, match="new Loader"):
            list(loader)


@pytest.mark.parametrize("options", [{"shuffle": True, "compression": "gzip"}, FALLBACK], ids=str)
def test_a_chunk_larger_than_the_budget_is_refused_with_a_size_that_works(
    tight_daemon, start_daemon, file, options
):
    id_file(file, 1000, width=1000, chunks=(1000, 1000), **options)
    with pytest.raises(MemoryError, match="chunk") as caught:
        next(iter(Loader(Dataset(file, "x", socket=tight_daemon.socket), 100)))
    [size] = re.findall(r"needs a budget of \D*([\d.]+ ?\w+)", str(caught.value))
    start_daemon(size)
    with Loader(Dataset(file, "x"), 100) as loader:
        assert [batch[0, -1] for batch in loader] == list(range(0, 1000, 100))


def test_external_storage_that_is_missing_raises_and_a_short_one_equals_h5py(daemon, same, file):
    raw = file.with_suffix(".raw")
    write(file, x=(np.arange(1, 9), {"external": [(raw, 0, 64)]}))
    os.truncate(raw, 40)
    with h5py.File(file) as handle:
        same(Dataset(file, "x")[:], handle["x"][:])
    raw.unlink()
    with pytest.raises(FileNotFoundError, match=raw.name):
        Dataset(file, "x")[:]
