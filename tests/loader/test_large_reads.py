"""`data[list]` gives results that are larger than the daemon's budget."""

import h5py
import numpy as np
import pytest
from daemons import id_file, write

from h5prefetch import Dataset, Field, Index
from h5prefetch.dataset import by_index


def test_every_kind_of_field_comes_whole(start_daemon, tmp_path):
    start_daemon("2MiB")
    x = np.arange(512 * 4096, dtype="i4").reshape(512, -1)
    names = np.array([b"n" * (n % 7) for n in range(512)], h5py.string_dtype())
    path = write(tmp_path / "a.h5", x=(x, {"chunks": (4, 4096), "compression": "lzf"}), s=names)
    calls = []

    def boxes(samples, _):
        calls.append(len(samples))
        return 0, samples, np.minimum(samples + samples % 3, 512)

    fields = (
        *("x", "s", Index(), Field("x", select=np.s_[:5], dtype="f8")),
        *(Field("x", boxes=boxes, ragged=True), Field("x", boxes=boxes, ragged="concat")),
    )
    data, order = Dataset(path, fields), np.random.default_rng(0).integers(512, size=101)
    rows, text, numbers, cast, ragged, (joined, offsets) = data[order]
    expected = [x[n : n + n % 3] for n in order]
    assert calls == [101]
    assert np.array_equal(rows, x[order])
    assert np.array_equal(cast, x[order, :5])
    assert (text, numbers.tolist()) == (names[order].tolist(), order.tolist())
    assert all(np.array_equal(a, b) for a, b in zip(ragged, expected, strict=True))
    assert np.array_equal(joined, np.concatenate(expected))
    assert np.diff(offsets).tolist() == list(map(len, expected))
    assert np.array_equal([each[0] for each in data.__getitems__(order)], x[order])
    assert np.array_equal(data[3][0], x[3])


@pytest.mark.parametrize(("limit", "value"), [("_PIECE_BYTES", 100), ("_PIECE_SAMPLES", 7)])
def test_a_read_past_the_size_of_a_piece(data, monkeypatch, limit, value):
    monkeypatch.setattr(by_index, limit, value)
    for _ in range(2):
        assert data[::-1].tolist() == list(range(99, -1, -1))


def test_one_sample_must_still_fit(start_daemon, tmp_path):
    start_daemon("2MiB")
    with pytest.raises(MemoryError, match="budget"):
        Dataset(id_file(tmp_path / "wide.h5", 3, 1 << 20), "x")[:]
