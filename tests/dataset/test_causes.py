"""What users really have in place of the file or dataset that they expect is named."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from daemons import id_file, write

from h5prefetch import Attr, Dataset, Error, Field, read


@pytest.fixture(autouse=True)
def _in_a_folder(daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.h5", b"")


def tarred(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.h5"))


CONTENTS = {
    "Git LFS.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "git-annex.*git annex get": b"/annex/objects/SHA256E-s9--00.h5\n",
    "DVC.*dvc pull": b"outs:\n- md5: 00\n  path: a.h5\n",
    "empty": b"",
    "HTML": b"\n<!DOCTYPE html><html>Sign in</html>",
    "XML": b'<?xml version="1.0"?><Error>AccessDenied</Error>',
    "JSON": b'{"error": "not found"}',
    "plain text": b"a,b\n1,2\n",
    "gzip.*gunzip": gzip.compress(b"x"),
    "bzip2": bz2.compress(b"x"),
    "xz": lzma.compress(b"x"),
    "a zip archive; unpack": saved(zipped),
    "tar archive": saved(tarred),
    "netCDF-3.*nccopy": b"CDF\x01" + bytes(28),
    "HDF4.*h4toh5": b"\x0e\x03\x13\x01" + bytes(28),
    "MATLAB.*-v7.3": b"MATLAB 5.0 MAT-file".ljust(128),
    "npy": saved(lambda buffer: np.save(buffer, [1])),
    "npz": saved(lambda buffer: np.savez(buffer, x=[1])),
    "pickle": pickle.dumps([1]),
    "Parquet": b"PAR1\x15\0PAR1",
    "macOS": b"\0\x05\x16\x07\0\x02\0\0Mac OS X",
    "zeros": bytes(4096),
    "binary mode": b"\x89HDF\n\x1a\n" + bytes(99),
    "copied whole": b"\x01\x02\x03",
}


@pytest.mark.parametrize("words", CONTENTS)
def test_a_file_of_another_kind_is_named(words):
    Path("b.h5").write_bytes(CONTENTS[words])
    for attempt in (lambda: Dataset([id_file("a.h5", 1), "b.h5"], "x"), lambda: read("b.h5", "x")):
        with pytest.raises(OSError, match=f"b.h5 is not an HDF5 file: .*{words}") as caught:
            attempt()
        assert isinstance(caught.value, Error)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("annexed.h5", "git annex get"),
        ("annex*.h5", "git annex get"),
        ("broken.h5", "broken symlink to gone.h5"),
        ("mount/a.h5", "mount is a broken symlink to unmounted"),
        ("mount/*.h5", "mount is a broken symlink to unmounted"),
        ("tracked.h5", "dvc pull"),
        ("track*.h5", "dvc pull"),
        ("folder/a.h5", "dvc pull"),
        ("packed.h5", "packed.h5.gz: unpack"),
        ("pack*.h5", "packed.h5.gz: unpack"),
        ("packed.h5.gz/a.h5", "is a file, not a folder"),
        ("ftp://127.0.0.1/a.h5", "URL.*mount"),
        (Path("gs://bucket/*.h5"), "give a URL as a string"),
        ("$DATA/a.h5", "expandvars"),
        ("a{0..3}.h5", "braces"),
        ("*.zarr", "only folders"),
    ],
)
def test_a_path_that_leads_nowhere_is_explained(path, words):
    Path("annexed.h5").symlink_to(".git/annex/objects/00/SHA256E-s9--00.h5")
    Path("broken.h5").symlink_to("gone.h5")
    Path("mount").symlink_to("unmounted")
    Path("a.zarr").mkdir()
    for name in ("tracked.h5.dvc", "folder.dvc", "packed.h5.gz"):
        Path(name).touch()
    with pytest.raises(FileNotFoundError, match=words):
        Dataset(path, "x")


def test_a_folder_is_explained():
    Path("store").mkdir()
    with pytest.raises(OSError, match=r"directory.*store/\*\.h5"):
        Dataset("store", "x")
    Path("store/.zgroup").touch()
    with pytest.raises(OSError, match="Zarr"):
        Dataset("store", "x")


def conventional_file():
    """The layouts that pandas, PyTables and AnnData write."""
    table = np.zeros(2, [("index", "i8"), ("values_block_0", "f8", (2,)), ("city", "S4")])
    datasets = {
        "df/block0_items": np.array([b"age", b"height"]),
        "df/block0_values": np.array([[1, 2], [3, 4]]),
        "tab/table": table,
        "events": np.zeros(2, [("energy", "f4"), ("time", "f8")]),
        "images": np.zeros((2, 2)),
        **{f"X/{name}": [0] for name in ("data", "indices", "indptr")},
        **{f"obs/kind/{name}": [0] for name in ("codes", "categories")},
    }
    with h5py.File(write("a.h5", **datasets), "a") as file:
        file["df"].attrs["pandas_type"] = np.bytes_(b"frame")
        file["tab"].attrs["pandas_type"] = np.bytes_(b"frame_table")
        file["tab/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps(["p", "q"], 0))
        file["images"].attrs["scale"] = 2
        file.attrs["rate"] = 8
    return "a.h5"


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("df/height", "pandas frame 'df'; use Field('df/block0_values', select=1)"),
        ("height", "Field('df/block0_values', select=1)"),
        ("df", "pandas frame, whose columns"),
        ("df/weight", "for 'age', use"),
        ("tab/q", "Field('tab/table', member='values_block_0', select=1)"),
        ("city", "pandas frame 'tab'"),
        ("events/energy", "member of the compound dataset 'events'"),
        ("events.energy", "member of the compound dataset 'events'"),
        ("energy", "Field('events', member='energy')"),
        ("events/enrgy", "its members are 'energy', 'time'"),
        ("X", "sparse matrix that does not say whether by row or by column"),
        ("obs/kind/code", "categorical column, which Field('obs/kind') reads"),
        ("rate", "Attr('/', 'rate')"),
        ("images/scale", "Attr('images', 'scale')"),
        ("images/attrs/scale", "Attr('images', 'scale')"),
        ("scale", "Attr('images', 'scale')"),
        ("images/0", "'images' is a dataset, not a group"),
        ("image?", "the wildcards are *"),
        (Attr("/", "images"), "Field('/images', axis=None)"),
    ],
)
def test_a_name_that_is_no_dataset_is_explained(field, words):
    with pytest.raises(KeyError) as caught:
        Dataset(conventional_file(), field)
    assert words in str(caught.value)


def test_the_advice_for_a_pandas_column_gives_that_column():
    assert Dataset(conventional_file(), Field("df/block0_values", select=1))[:].tolist() == [2, 4]
