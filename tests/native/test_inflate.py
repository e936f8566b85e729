"""The kernel's inflate against zlib's."""

import ctypes
import mmap
import zlib
from pathlib import Path

import numpy as np
import pytest

from h5prefetch.chunks import filters
from h5prefetch.native import kernel

pytestmark = pytest.mark.skipif(
    not {"avx2", "bmi1", "bmi2"} <= set(Path("/proc/cpuinfo").read_text().split()),
    reason="the kernel inflates only with AVX2 and BMI",
)
BOTH_WAYS = pytest.mark.parametrize("few_matches", [False, True])
STRATEGIES = [zlib.Z_DEFAULT_STRATEGY, zlib.Z_FILTERED, zlib.Z_HUFFMAN_ONLY, zlib.Z_FIXED]


def noisy(rng, size):
    """Literals of short and long codes, and matches of every length and distance."""
    data = rng.geometric(rng.choice([0.01, 0.1]), size).astype(np.uint8)
    for at in rng.integers(1, size, size // 400).tolist():
        distance = min(at, int(2 ** rng.uniform(0, 15)))
        length = min(size - at, int(2 ** rng.uniform(1.6, 8.2)))
        data[at : at + length] = np.resize(data[at - distance : at], length)
    return data.tobytes()


def deflated(rng, data):
    """With any of zlib's settings, and a flush that leaves an empty stored block."""
    level, window, memory = rng.integers([0, 9, 1], [10, 16, 10]).tolist()
    packer = zlib.compressobj(level, zlib.DEFLATED, window, memory, rng.choice(STRATEGIES))
    cut = rng.integers(len(data))
    head = packer.compress(data[:cut]) + packer.flush(zlib.Z_SYNC_FLUSH)
    return head + packer.compress(data[cut:]) + packer.flush()


def fenced(data, at_end):
    """A copy beside a page that kills the process if it is touched."""
    pages = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + pages):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert not ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0)
    copy = memory[mmap.PAGESIZE + at_end * (pages - len(data)) :][: len(data)]
    copy[:] = np.frombuffer(data, np.uint8)
    return copy


def inflate(streams, sizes, few_matches, at_end=True):
    outs = [fenced(bytes(size), at_end) for size in sizes]
    done = kernel.loops.inflate([fenced(each, at_end) for each in streams], outs, few_matches)
    return [out.tobytes() if ok else None for out, ok in zip(outs, done, strict=True)]


@BOTH_WAYS
@pytest.mark.parametrize("seed", range(8))
def test_sound_streams_are_inflated_to_their_values(seed, few_matches):
    rng = np.random.default_rng(seed)
    values = [noisy(rng, int(2 ** rng.uniform(11, 17))) for _ in range(24)]
    streams = [deflated(rng, each) for each in values]
    assert inflate(streams, map(len, values), few_matches, seed % 2) == values


@BOTH_WAYS
@pytest.mark.parametrize("seed", range(8))
def test_damage_is_left_to_the_library_and_harms_no_neighbour(seed, few_matches):
    rng = np.random.default_rng(seed)
    data = noisy(rng, 3000)
    for _ in range(150):
        sound = deflated(rng, data)
        stream, size = bytearray(sound), len(data)
        match rng.integers(4):
            case 0:
                del stream[-int(2 ** rng.uniform(0, 9)) :]
            case 1:
                size += int(rng.choice([-300, -17, -1, 1, 300]))
            case kind:
                stream[rng.integers(80 if kind == 2 else len(stream))] ^= 1 << rng.integers(8)
        try:
            right = zlib.decompress(stream)
        except zlib.error:
            right = None
        sizes = [len(data), size, *[len(data)] * 3]
        found = inflate([sound, stream, sound, sound, sound], sizes, few_matches, seed % 2)
        assert found.pop(1) in (None, right)
        assert found[:3] == [data] * 3


def test_the_checksum_of_the_largest_bytes_does_not_overflow():
    data = b"\xff" * 1_000_003
    assert inflate([zlib.compress(data, 0)] * 4, [len(data)] * 4, True) == [data] * 4


def test_buffers_are_checked():
    with pytest.raises(BufferError):
        kernel.loops.inflate([b"x"], [b"read-only"], True)
    with pytest.raises(IndexError):
        kernel.loops.inflate([b"x"], [], True)


def test_the_race_follows_the_faster_way():
    inflater = filters.Inflater()

    def share_of_library(cost):
        ways = []
        for _ in range(600):
            ways.append(way := inflater.choose())
            inflater.record(way, 1 if way else cost)
        return ways[300:].count(0) / 300

    assert share_of_library(1.5) < 0.02
    assert share_of_library(0.5) > 0.95
    assert share_of_library(1.5) < 0.02
