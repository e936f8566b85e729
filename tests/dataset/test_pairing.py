"""Fields whose totals agree: an error where their parts do not, and silence where they do."""

import copy
import re

import h5py
import numpy as np
import pytest

from h5prefetch import Attr, Dataset, Field, Loader


@pytest.fixture
def make(daemon, tmp_path, monkeypatch):
    """Makes datasets from words such as `a.h5:e0/x=3`. Each group has an attribute `r`."""
    monkeypatch.chdir(tmp_path)

    def make(words):
        for name, path, rows in re.findall(r"(\S+):(\S+)=(\d+)", words):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            with h5py.File(name, "a") as file:
                file.create_dataset(path, data=np.arange(int(rows))).parent.attrs["r"] = 1

    return make


def first_rows(samples, _):
    return samples % 2, 0, 1


TWO = "a.h5:x=3 a.h5:y=3 b.h5:x=3 b.h5:y=3"
GROUPS = "a.h5:e0/x=3 a.h5:e0/y=3 a.h5:e1/x=3 a.h5:e1/y=3"
SHIFTED = "a.h5:e0/x=3 a.h5:e1/x=3 a.h5:e1/y=3 a.h5:e2/y=3"
BACKWARDS = ["b.h5", "a.h5"]
DOUBTFUL = {
    "lengths": ("a.h5:x=3 a.h5:y=4 b.h5:x=4 b.h5:y=3", "x", "y", "'x' of .*a.h5 .* 3 and 4 rows"),
    "an empty part": ("a.h5:x=0 a.h5:y=4 b.h5:x=4 b.h5:y=0", "x", "y", "0 and 4 rows"),
    "lengths in other files": (
        "x1.h5:x=3 x2.h5:x=4 y1.h5:y=4 y2.h5:y=3",
        *(Field("x", files="x*"), Field("y", files="y*"), "x1.h5 .*y1.h5.* 3 and 4 rows"),
    ),
    "totals of files": (
        "a.h5:e0/x=1 a.h5:e1/x=2 a.h5:y=4 b.h5:e0/x=4 b.h5:y=3",
        *("e*/x", "y", "a.h5.* 3 and 4 rows"),
    ),
    "shifted groups": (SHIFTED, "e*/x", "e*/y", "'e0/x' .* beside 'e1/y'"),
    "other groups": ("a.h5:e0/x=3 a.h5:e1/y=3", "e*/x", "e*/y", "'e0/x' .* beside 'e1/y'"),
    "a later group": (
        f"{GROUPS} a.h5:e2/x=3 a.h5:e3/y=3",
        *("e*/x", "e*/y", "'e2/x' .* beside 'e3/y'"),
    ),
    "shifted names": ("a.h5:x0=3 a.h5:x1=3 a.h5:y1=3 a.h5:y2=3", "x*", "y*", "'x0' .* 'y1'"),
    "order of groups": (GROUPS, "e*/x", Field(["e1/y", "e0/y"]), "'e0/x' .* beside 'e1/y'"),
    "order of files": (TWO, "x", Field("y", files=BACKWARDS), "a.h5 stands beside 'y' of .*b.h5"),
    "a gap in a parallel folder": (
        "i/1.h5:x=3 i/2.h5:x=3 o/1.h5:y=3 o/3.h5:y=3",
        *(Field("x", files="i/*"), Field("y", files="o/*"), "i/2.h5 .*o/3.h5"),
    ),
    "sorted as text": (
        "x_2.h5:x=3 x_10.h5:x=3 y_2.h5:y=3 y_10.h5:y=3",
        *(Field("x", files="x*"), Field("y", files=["y_10.h5", "y_2.h5"]), "x_2.h5 .*y_10.h5"),
    ),
    "files against groups": (
        "e1.h5:x=3 e2.h5:x=3 y.h5:e2=3 y.h5:e3=3",
        *(Field("x", files="e*"), Field("e*", files="y.h5"), "e1.h5 stands beside 'e2'"),
    ),
    "whole parts": (SHIFTED, "e*/x", Field("e*/y", axis=None), "'e0/x' .* 'e1/y'"),
    "whole parts alone": (SHIFTED, *(Field(f"e*/{n}", axis=None) for n in "xy"), "'e1/y'"),
    "one whole part of many": (
        "a.h5:e0/x=3 a.h5:e1/x=3 a.h5:e0/goal=1",
        *("e*/x", Field("e*/goal", axis=None), "'e1/x' .* no further part"),
    ),
    "attributes of files": (TWO, "x", Attr("/", "r", files=BACKWARDS), "a.h5 .*'/' of .*b.h5"),
    "attributes of groups": (SHIFTED, "e*/y", Attr(["e0", "e1"], "r"), "'e1/y' .* 'e0'"),
    "shared boxes": (SHIFTED, *(Field(f"e*/{n}", boxes=first_rows) for n in "xy"), "'e1/y'"),
}
SOUND = {
    "the same files": (TWO, "x", "y"),
    "the same groups": (GROUPS, "e*/x", "/e*/y", Attr("e*", "r"), Attr("/e0", "r")),
    "both backwards": (TWO, Field("x", files=BACKWARDS), Field("y", files=BACKWARDS)),
    "parallel folders": (
        "i1/2.h5:x=3 i1/10.h5:x=4 i2/2.h5:y=3 i2/10.h5:y=4",
        *(Field("x", files="i1/*"), Field("y", files="i2/*"), Attr("/", "r", files="i2/*")),
    ),
    "other names": (
        "x_1.h5:x=3 x_2.h5:x=4 y_01.h5:y=3 y_02.h5:y=4",
        *(Field("x", files="x*"), Field("y", files="y*")),
    ),
    "unrelated names": (
        "x_a.h5:x=3 x_b.h5:x=4 y_1.h5:y=3 y_2.h5:y=4",
        *(Field("x", files="x*"), Field("y", files="y*")),
    ),
    "labels in one file": (f"{TWO} l.hdf:y=6", "x", Field("y", files="l.hdf")),
    "labels in fewer files": (
        f"{TWO} c.h5:x=3 1.hdf:y=5 2.hdf:y=4",
        *("x", Field("y", files="*.hdf")),
    ),
    "labels for each file": (
        "a.h5:e0/x=1 a.h5:e1/x=2 a.h5:y=3 b.h5:e0/x=4 b.h5:y=4",
        *("e*/x", "y", Attr("/", "r")),
    ),
    "one file twice": (TWO, "x", Field("y", files=["b.h5", "b.h5"])),
    "rows says so": (TWO, "x", Field("y", files=BACKWARDS, rows=np.arange(6))),
}


def dataset(fields):
    return Dataset("*.h5", fields, length=4 if getattr(fields[0], "boxes", None) else None)


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubtful_pairing_is_refused_with_the_first_pair_that_differs(make, case):
    files, *fields, words = DOUBTFUL[case]
    make(files)
    with pytest.raises(ValueError, match=f"paired wrongly.* but .*{words}.*by_position=True"):
        dataset(fields)
    first = Field(fields[0]) if isinstance(fields[0], str) else copy.copy(fields[0])
    first.by_position = True
    data = dataset([first, fields[1]])
    assert len(data[0]) == len(next(iter(Loader(data)))) == 2


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_pairing_is_taken(make, case):
    files, *fields = SOUND[case]
    make(files)
    assert len(dataset(fields)[0]) == len(fields)


def test_fields_are_compared_beyond_the_first(make):
    make(f"{SHIFTED} a.h5:labels=6")
    with pytest.raises(ValueError, match=r"'e0/x' .* 'e1/y'"):
        Dataset("a.h5", ("labels", "e*/x", "e*/y"))
