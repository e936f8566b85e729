"""Plugin filters, decoded without HDF5."""

import blosc2
import h5py
import hdf5plugin
import numpy as np
import pytest
from hdf5plugin import Bitshuffle, Blosc2, Zfp

from h5prefetch.chunks import codec, filters

FILTERS = {
    **{f"bitshuffle-{name}": Bitshuffle(cname=name) for name in ("none", "lz4", "zstd")},
    **{f"bitshuffle-{name}-16": Bitshuffle(16, cname=name) for name in ("none", "lz4", "zstd")},
    **{f"blosc2-{name}": Blosc2(name) for name in ("blosclz", "lz4", "lz4hc", "zlib", "zstd")},
    "blosc2-bits": Blosc2(filters=Blosc2.BITSHUFFLE),
    "blosc2-delta": Blosc2(filters=Blosc2.DELTA),
    "blosc2-stored": Blosc2(clevel=0),
    "bzip2": hdf5plugin.BZip2(),
    "lz4": hdf5plugin.LZ4(512),
    "lz4-whole": hdf5plugin.LZ4(),
    "zstd": hdf5plugin.Zstd(),
    "zfp-default": Zfp(),
    "zfp-expert": Zfp(minbits=100, maxbits=400, maxprec=20, minexp=-5),
    "zfp-rate": Zfp(rate=9),
    "zfp-precision": Zfp(precision=14),
    "zfp-accuracy": Zfp(accuracy=0.01),
    "zfp-reversible": Zfp(reversible=True),
    "scaleoffset": {"scaleoffset": 2},
}
GRIDS = [((4000,), (1003,)), ((9, 40, 31), (2, 33, 20)), ((3, 5, 9, 6), (1, 5, 4, 6))]


def values(shape, dtype):
    """Zeros, then noise, then what compresses well."""
    data = np.random.default_rng(0).normal(0, 30, shape).cumsum().astype(dtype)
    data[: data.size // 3] = 0
    data[2 * data.size // 3 :] //= 100
    return data.reshape(shape)


def check(stack, file, data, chunks, **options):
    with h5py.File(file, "w") as f:
        f.create_dataset("x", data=data, chunks=chunks, **options)
    layout = stack.check(file)
    assert layout.storage == "chunked"
    return layout


@pytest.mark.parametrize("name", FILTERS)
def test_values_equal_those_of_the_plugin(stack, file, name):
    types = ["f4", "f8"] if name == "scaleoffset" else ["f4", "i8", "f8" if "zfp" in name else "u1"]
    for shape, chunks in GRIDS:
        for dtype in types[:: 2 if name == "zfp-accuracy" else 1]:
            check(stack, file, values(shape, dtype), chunks, **FILTERS[name])


def test_blosc2_blocks_are_put_in_their_places(stack, file):
    data = np.arange(2 * 500 * 300, dtype="f4").reshape(2, 500, 300)
    check(stack, file, data, data.shape, **Blosc2())
    assert stack.tally.bytes_read < data.nbytes  # The fallback counts what it decoded.


@pytest.mark.parametrize("shape", [(4096,), (500, 301)])
def test_blosc2_chunks_of_zeros_need_no_hdf5(stack, file, shape):
    data = np.zeros(shape, "f4")
    check(stack, file, data, shape, **Blosc2())
    assert stack.tally.bytes_read < data.nbytes


def test_blosc2_layers_that_are_not_known_are_left_to_hdf5(stack, file):
    data = np.arange(60, dtype="f4").reshape(6, 10)
    frame = blosc2.asarray(data, chunks=data.shape, blocks=(4, 4)).to_cframe()
    older = bytearray(frame.replace(b"\xa4b2nd", b"\xa7caterva"))
    # The lengths of the header, the frame and the names, and the layer's offset.
    for end in (15, 24, 91, older.index(b"caterva") + 12):
        older[end - 2 : end] = (int.from_bytes(older[end - 2 : end]) + 3).to_bytes(2)
    with h5py.File(file, "w") as f:
        dataset = f.create_dataset("x", data.shape, "f4", chunks=data.shape, **Blosc2())
        dataset.id.write_direct_chunk((0, 0), bytes(older))
    stack.assert_same(stack.load(stack.check(file)), data)


@pytest.mark.parametrize("name", ["none", "lz4", "zstd"])
@pytest.mark.parametrize("dtype", ["S3", "u1", "f8", "S100"])
def test_bitshuffle_blocks_of_size_0_have_the_usual_size(stack, file, name, dtype):
    data = np.random.default_rng(0).integers(0, 99, 9001).astype(dtype)
    check(stack, file, data, data.shape, **Bitshuffle(cname=name))
    if name != "none":
        with h5py.File(file, "r+") as f:
            stored = f["x"].id.read_direct_chunk((0,))[1]
            f["x"].id.write_direct_chunk((0,), stored[:8] + bytes(4) + stored[12:])
        stack.assert_same(stack.load(stack.check(file)), data)


def test_tiny_blocks_may_more_than_double_a_chunk(stack, file):
    noise = np.random.default_rng(0).integers(0, 256, 4096, "u1")
    check(stack, file, noise, noise.shape, **Bitshuffle(8, cname="zstd"))


def test_a_bitshuffle_block_may_compress_to_its_own_length(stack, file):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64), "u1")
    noise[np.arange(64) < np.arange(64)[:, None]] &= 0xFE
    check(stack, file, noise, (1, 64), **Bitshuffle())
    with h5py.File(file) as f:
        assert 12 + 4 + 64 in {f["x"].id.get_chunk_info(i).size for i in range(64)}


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "u8", "i8"])
@pytest.mark.parametrize("fill", [None, 7])
def test_scale_offset_integers_of_every_width_equal_h5py(stack, file, dtype, fill):
    rng, width = np.random.default_rng(0), 8 * np.dtype(dtype).itemsize
    rows = [rng.integers(0, 1 << bits, 21, "u8") - np.uint64(9) for bits in range(width + 1)]
    data = np.array(rows).astype(dtype)
    data[::2, 3] = 7
    check(stack, file, data, (1, 21), scaleoffset=0, fillvalue=fill)


@pytest.mark.parametrize("name", FILTERS)
def test_damaged_bytes_give_an_error_or_fill_the_whole_chunk(stack, file, name):
    """What a codec leaves unwritten would show another client's values."""
    data, rng = values((12, 50), "f4"), np.random.default_rng(0)
    layout = check(stack, file, data, data.shape, **FILTERS[name])
    with h5py.File(file) as f:
        mask, sound = f["x"].id.read_direct_chunk((0, 0))
    decode, refused = filters.pipeline(layout.filters, mask, data.nbytes).decode, 0
    for _ in range(150):
        stored = np.frombuffer(sound, "u1")[: rng.choice([None, rng.integers(len(sound))])].copy()
        if len(stored):
            stored[rng.integers(0, min(len(stored), rng.choice([24, 250, 9999])), 2)] = rng.choice(
                [0, 255, rng.integers(256)]
            )
        outs = [np.full(data.nbytes, dirt, "u1") for dirt in (0, 255)]
        try:
            lengths = {len(decode(stored.data, out=out)) for out in outs}
        except (*codec.FAULTS, codec.UnusualError):
            lengths = set()
        refused += lengths != {data.nbytes}
        assert lengths != {data.nbytes} or (outs[0] == outs[1]).all()
    assert refused or "zfp" in name  # Any bits are a ZFP stream.
