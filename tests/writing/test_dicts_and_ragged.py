"""Dicts, text and variable-length values, read back with h5py."""

import os
import resource
import signal

import h5py
import numpy as np
import pytest
from standin import spawn

from h5prefetch import Writer, errors

NAMES = [f"caf\xe9 {n}" * (n % 4) for n in range(3000)]
ARRAYS = [np.arange(n % 7, dtype="f4") + n for n in range(3000)]
SCORES = np.arange(6000, dtype="f4").reshape(-1, 2)


def batch(rows):
    pick = lambda values: [values[row] for row in rows]  # noqa: E731
    return {"scores": SCORES[rows], "about": {"name": pick(NAMES), "ids": pick(ARRAYS)}}


def check(file, group, count, same):
    with h5py.File(file) as root:
        same(root[group]["scores"][:count], SCORES[:count])
        same(list(root[group]["about/name"].asstr()[:count]), NAMES[:count])
        same(list(root[group]["about/ids"][:count]), ARRAYS[:count])


@pytest.mark.parametrize("path", ["/", "a/b"])
@pytest.mark.parametrize("options", [{}, {"length": 3000}, {"compression": "zstd"}], ids=str)
def test_a_dict_becomes_a_group(file, same, path, options):
    with Writer(file, path, **options) as writer:
        for rows in np.split(np.arange(3000), [5, 5, 6, 1500]):
            writer.append(batch(rows))
    check(file, path, 3000, same)


def test_rows_come_in_any_order_and_the_last_repeat_wins(file, same):
    order = np.random.default_rng(0).permutation(3000)
    with Writer(file, "g", length=3001) as writer:
        writer.write([9, 3, 9], batch([1, 2, 3]))
        for rows in np.split(order, 30):
            writer.write(np.append(rows[0], rows), batch(np.append(5, rows)))
    check(file, "g", 3000, same)
    with h5py.File(file) as root:
        assert (root["g/about/name"][-1], len(root["g/about/ids"][-1])) == (b"", 0)


@pytest.mark.parametrize(
    ("options", "batches", "expected"),
    [
        ({}, [np.array(["a", "bc"]), [b"d"], np.array([b"ef"])], [b"a", b"bc", b"d", b"ef"]),
        ({"dtype": "S3"}, [["\xe9", "abc"]], [np.bytes_("\xe9".encode()), np.bytes_(b"abc")]),
        ({"dtype": str, "sample_shape": 2}, [[["a", ""]]], [np.array([b"a", b""], object)]),
        ({}, [[b"\xff\0"], [b"a"]], [np.uint8([255, 0]), np.uint8([97])]),
        ({}, [(np.int16([1, 2]), np.array([0, 1, 2]))], [np.int16([1]), np.int16([2])]),
        (
            {},
            [[[], [True]], np.zeros((1, 2), bool)],
            [np.bool_([]), np.bool_([1]), np.bool_([0, 0])],
        ),
        ({"sample_shape": [None]}, [[[1, 2]], [[3]]], [np.int64([1, 2]), np.int64([3])]),
        ({"sample_shape": (None,), "dtype": ">f2"}, [[[0.1]]], [np.float16([0.1])]),
        ({"dtype": "u1"}, [[[1], [2, 3]]], [np.uint8([1]), np.uint8([2, 3])]),
        ({"dtype": h5py.vlen_dtype("u1")}, [[[1], [2]]], [np.uint8([1]), np.uint8([2])]),
    ],
)
def test_each_form_of_text_and_ragged_values(file, same, options, batches, expected):
    with Writer(file, "x", **options) as writer:
        for each in batches:
            writer.append(each)
    with h5py.File(file) as root:
        same(list(root["x"][:]), expected)


def test_a_ragged_batch_may_be_reused_at_once(file, same):
    rows = [np.ones(1), np.ones(3)]
    with Writer(file, "x") as writer:
        for n in range(50):
            rows[0][:] = rows[1][:] = n
            writer.append(rows)
    with h5py.File(file) as root:
        same(np.concatenate(root["x"][:]), np.arange(50.0).repeat(4))


def test_a_bad_key_leaves_the_whole_batch_unwritten(file, same):
    good = batch([1, 2])
    with Writer(file, "g", dtype={"scores": "f4"}, compression={"scores": "gzip"}) as writer:
        with pytest.raises(errors.UsageError, match="`dtype` has the key 'scores'"):
            writer.append({"score": SCORES})
        writer.append(batch([0, 1, 2]))
        for about, words in [
            ({"name": ["a", "b\0"]}, "'about/name'.*null"),
            ({"name": ["a", None]}, "holds None"),
            ({"name": [1, 2]}, "does not suit"),
            ({"name": ["a"]}, "same number of rows"),
            ({"ids": [[1j], []]}, "lose data"),
            ({"ids": [np.ones((1, 2)), np.ones((2, 2))]}, "one axis"),
            ({"more": [1, 2]}, "same keys"),
            ({3: [1, 2]}, "a key must be"),
        ]:
            with pytest.raises(errors.Error, match=words):
                writer.append({**good, "about": good["about"] | about})
        with pytest.raises(errors.UsageError, match="is one array"):
            writer.append(SCORES)
    check(file, "g", 3, same)
    with h5py.File(file) as root:
        assert (len(root["g/scores"]), root["g/scores"].compression) == (3, "gzip")


def test_keys_replace_only_their_own_datasets_and_only_if_asked(file):
    with h5py.File(file, "w") as root:
        root["g/a"] = root["g/other"] = root["x"] = [0]
    before = file.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite"), Writer(file, "g") as writer:
        writer.append({"b": [1], "a": [1]})
    assert file.read_bytes() == before
    with Writer(file, "g", overwrite=True) as one, Writer(file, "g") as other:
        one.append({"a": [1]})
        with pytest.raises(FileExistsError, match="another Writer"):
            other.append({"a": [2]})
        other.append({"b": [2]})
    with Writer(file, "x", overwrite=True) as writer:
        writer.append({"a": [3]})
    with h5py.File(file) as root:
        assert [root[path][0] for path in ("g/other", "g/a", "g/b", "x/a")] == [0, 1, 2, 3]


def test_a_kill_or_a_full_disk_keeps_the_flushed_rows(tmp_path, same):
    assert spawn(fill_the_disk_then_die, tmp_path).wait() == -signal.SIGKILL
    for name in ("full.h5", "killed.h5"):
        check(tmp_path / name, "g", 1003, same)


def fill_the_disk_then_die(folder):
    full, killed = (Writer(folder / name, "g") for name in ("full.h5", "killed.h5"))
    for writer in full, killed:
        writer.append(batch(np.arange(1003)))
        writer.flush()
    flushed = (folder / "killed.h5").stat().st_size
    while (folder / "killed.h5").stat().st_size < flushed + (1 << 20):
        killed.append(batch(np.arange(3000)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (flushed + 4096,) * 2)
    with pytest.raises(errors.WriteError, match="Free some space"), full:
        full.append(batch(np.arange(3000)))
    os.kill(os.getpid(), signal.SIGKILL)
