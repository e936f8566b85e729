"""Damage and change fail the chunks that they touch, and say where."""

import os
import struct

import h5py
import hdf5plugin
import numpy as np
import pytest
from processes import descriptors

from h5prefetch.chunks import filters
from h5prefetch.errors import ChangedError, DamagedError
from h5prefetch.storage.reader import PosixReader, Reader
from h5prefetch.storage.stamps import stamp_of

DATA = np.arange(3000, dtype="i4") // 9
CODECS = {
    "deflate": {"compression": "gzip", "shuffle": True},
    "lzf": {"compression": "lzf"},
    "szip": {"compression": "szip"},
    "zstd": hdf5plugin.Zstd(),
    "lz4": hdf5plugin.LZ4(),
    "blosc": hdf5plugin.Blosc(),
    "blosc2": hdf5plugin.Blosc2(),
    "bitshuffle": hdf5plugin.Bitshuffle(cname="none"),
    "bitshuffle-lz4": hdf5plugin.Bitshuffle(256),
    "bitshuffle-zstd": hdf5plugin.Bitshuffle(256, cname="zstd"),
    "bzip2": hdf5plugin.BZip2(),
    "fletcher32": {"fletcher32": True},
}
NARROW = h5py.h5t.STD_I32LE.copy()
NARROW.set_precision(20)
NEEDS_HDF5 = {"dtype": h5py.Datatype(NARROW)}


def write(file, **options):
    with h5py.File(file, "w") as f:
        dataset = f.create_dataset("x", data=DATA, chunks=(1000,), **options)
        return dataset.id.get_chunk_info(1)


def overwrite(file, offset, data):
    with open(file, "r+b") as f:
        f.seek(offset)
        f.write(data)


def assert_only_the_middle_chunk_fails(stack, file):
    loaded, errors = stack.attempt(stack.layout(file))
    assert list(errors) == [1]
    assert isinstance(errors[1], DamagedError)
    assert f"chunk at (1000,) of dataset '/x' of {file}" in str(errors[1])
    stack.assert_same(loaded[:1000], DATA[:1000])
    stack.assert_same(loaded[2000:], DATA[2000:])


def test_a_bad_chunk_fails_alone_among_those_inflated_with_it(stack, file):
    data = np.random.default_rng(0).integers(0, 64, (9, 2000), "u1")
    with h5py.File(file, "w") as f:
        dataset = f.create_dataset("x", data=data, chunks=(1, 2000), compression="gzip")
        chunk = dataset.id.get_chunk_info(5)
    overwrite(file, chunk.byte_offset + 700, b"harm")
    filters.pipeline.cache_clear()
    for _ in range(3):  # A turn for each way of inflating.
        loaded, errors = stack.attempt(stack.layout(file))
        assert list(errors) == [5]
        stack.assert_same(np.delete(loaded, 5, 0), np.delete(data, 5, 0))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("harm", ["cut in half", "cut to a byte", "too few values", "too many"])
def test_a_chunk_of_the_wrong_length_fails_alone(stack, file, codec, harm):
    write(file, **CODECS[codec])
    with h5py.File(file, "r+") as f:
        length = {"too few values": 992, "too many": 1008}.get(harm, 1000)
        other = f.create_dataset("y", data=DATA[:length], chunks=(length,), **CODECS[codec])
        stored = other.id.read_direct_chunk((0,))[1]
        end = {"cut in half": len(stored) // 2, "cut to a byte": 1}.get(harm)
        f["x"].id.write_direct_chunk((1000,), stored[:end])
    assert_only_the_middle_chunk_fails(stack, file)


@pytest.mark.parametrize("options", [{}, NEEDS_HDF5], ids=["direct", "fallback"])
def test_a_wrong_checksum_fails_its_chunk(stack, file, options):
    chunk = write(file, fletcher32=True, **options)
    overwrite(file, chunk.byte_offset + 20, b"\x5a\x5a")
    assert_only_the_middle_chunk_fails(stack, file)


def test_an_absurd_size_in_the_index_is_not_allocated(stack, file):
    chunk = write(file, compression="gzip")
    key = file.read_bytes().index(struct.pack("<IIQ", chunk.size, 0, 1000))
    overwrite(file, key, struct.pack("<I", 2**32 - 1))
    assert_only_the_middle_chunk_fails(stack, file)


def test_a_damaged_part_of_the_index_spares_the_other_chunks(stack, file):
    with h5py.File(file, "w") as f:
        f.create_dataset("x", data=DATA, chunks=(10,))
    overwrite(file, file.read_bytes().rindex(b"TREE"), b"XXXX")
    loaded, errors = stack.attempt(stack.layout(file))
    assert 0 < len(errors) < 100
    stack.assert_same(loaded[:1000], DATA[:1000])


def test_a_bad_sector_spares_the_chunks_read_with_it(stack, file):
    bad = write(file, compression="gzip").byte_offset

    class Scratched(PosixReader):
        descriptors = Reader.descriptors

        def read(self, file, offsets, buffers):
            if any(a <= bad < a + len(b) for a, b in zip(offsets, buffers, strict=True)):
                raise DamagedError("Input/output error")
            super().read(file, offsets, buffers)

    stack.store.reader = Scratched(1)
    assert_only_the_middle_chunk_fails(stack, file)


@pytest.mark.parametrize("options", [{}, NEEDS_HDF5], ids=["direct", "fallback"])
@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("change", ["touch", "truncate", "remove", "pipe"])
def test_a_file_that_changes_is_never_read(stack, file, options, was_read, change):
    write(file, **options)
    layout = stack.check(file) if was_read else stack.layout(file)
    if change == "touch":
        os.utime(file, ns=(1, 1))
    elif change == "truncate":
        os.truncate(file, 100)
    else:
        file.unlink()
    if change == "pipe":
        os.mkfifo(file)
    assert [type(error) for error in stack.attempt(layout)[1].values()] == [ChangedError] * 3


def test_reads_survive_short_counts(file, monkeypatch):
    DATA.tofile(file)
    real = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *call: min(real(*call), 1001))
    reader, stamp, out = PosixReader(1), stamp_of(bytes(file), file.stat()), np.zeros_like(DATA)
    reader.read(stamp, [0, DATA.nbytes // 2], list(out.view(np.uint8).reshape(2, -1)))
    assert (out == DATA).all()
    with pytest.raises(DamagedError, match="ends before"):
        reader.read(stamp, [DATA.nbytes - 1], [bytearray(2)])
    reader.close()


def test_only_idle_files_are_closed_and_the_oldest_first(tmp_path):
    def open_names():
        return sorted(name[-1] for name in descriptors().values() if f"{tmp_path}/" in name)

    for name in "abcd":
        (tmp_path / name).write_bytes(b"1")
    a, b, c, d = (stamp_of(bytes(path), path.stat()) for path in sorted(tmp_path.iterdir()))
    reader = PosixReader(2)
    with reader.descriptors([a]):
        for stamp in (b, c, b):
            reader.read(stamp, [0], [bytearray(1)])
        with pytest.raises(DamagedError) as kept:
            reader.read(d, [1], [bytearray(1)])
        assert open_names() == ["a", "b", "d"]
        reader.close()
        assert open_names() == ["a"]
    assert not open_names(), kept
