"""Matching, links, the errors for bad names, the cache and the roots."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from h5prefetch import errors
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.model import values


def write(file, members):
    file.parent.mkdir(exist_ok=True)
    with h5py.File(file, "w") as f:
        for name, value in members.items():
            f[name] = value
    return file


def test_matches_come_by_pattern_and_then_in_natural_order(stack, file):
    write(file, {"d/e10/x": 1, "d/e2/x": 1, "d/e3/y": 1, "d/e4/deep/x": 1, "d/e5": 1, "a": 1})
    assert stack.names(file, "d/e*/x", "none*", "/a") == [b"d/e2/x", b"d/e10/x", b"/a"]


def test_an_existing_name_is_not_a_pattern(stack, file):
    write(file, {"a*": 1, "ab": 2, "[b]?": 3})
    assert stack.names(file, "a*", "[b]*") == [b"a*", b"[b]?"]


def test_a_large_group_is_shared_out_with_progress(stack, file):
    names = [b"g/%d" % i for i in range(1100)]
    write(file, dict.fromkeys(names, 1))
    seen = []
    matches = stack.catalog.describe([bytes(file)], [b"g/*"], b"/", lambda *now: seen.append(now))
    assert [match.name for match in matches] == names == stack.names(file, *names)
    assert len(seen) > 2
    assert seen[-1] == (1101, 1101)


def test_many_files_keep_their_order(stack, tmp_path):
    files = [bytes(write(tmp_path / f"{i}.h5", {"x": np.zeros(i + 1)})) for i in range(70)]
    matches = stack.catalog.describe([*files, files[0]], [b"x"], b"/")
    assert [(m.file, m.layout.shape[0]) for m in matches] == [(i, i % 70 + 1) for i in range(71)]


@pytest.mark.parametrize("typed", [b"caf\xe9", "café", "caf*", "*é"])
def test_a_latin1_name_is_found_however_it_is_typed(stack, file, typed):
    write(file, {b"caf\xe9": [4]})
    assert stack.load(stack.layout(file, typed)).tolist() == [4]


@pytest.mark.parametrize(
    ("paths", "kind", "words"),
    [
        (["imagse"], errors.MissingDatasetError, "did you mean 'images'"),
        (["labels"], errors.MissingDatasetError, "did you mean 'train/labels'"),
        (["images", "zzz"], errors.MissingDatasetError, "no dataset 'zzz'"),
        (["images/x"], errors.MissingDatasetError, "no dataset"),
        (["train/z*"], errors.MissingDatasetError, "matches 'train/z*'"),
        (["train"], errors.MissingDatasetError, "group, not a dataset; name one of its datasets"),
        (["tr*"], errors.MissingDatasetError, "'train/labels'"),
        (["/"], errors.MissingDatasetError, "'/images'"),
        (["loop"], errors.MissingDatasetError, "link to nothing"),
        (["away"], errors.MissingFileError, "gone.h5"),
        (["null"], errors.UnsupportedError, "null dataspace"),
        (["refs"], errors.UnsupportedError, "references"),
    ],
)
def test_a_bad_path_is_explained(stack, file, paths, kind, words):
    links = {"loop": h5py.SoftLink("/loop"), "away": h5py.ExternalLink("gone.h5", "x")}
    odd = {"null": h5py.Empty("f4"), "refs": np.empty(0, h5py.ref_dtype)}
    write(file, {"images": 1, "train/labels": 1} | links | odd)
    with pytest.raises(kind) as caught:
        stack.names(file, *paths)
    assert words in str(caught.value)
    assert str(file) in str(caught.value)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda file: None, errors.MissingFileError, "no file"),
        (lambda file: file.write_text("text"), errors.DamagedError, "not an HDF5 file"),
        (lambda file: file.touch(), errors.DamagedError, "not an HDF5 file"),
        (lambda file: file.mkdir(), errors.DamagedError, "directory"),
        (os.mkfifo, errors.DamagedError, "pipe"),
        (lambda file: os.truncate(write(file, {"x": 1}), 999), errors.DamagedError, "truncated"),
    ],
)
def test_a_bad_file_is_explained(stack, file, make, kind, words):
    make(file)
    with pytest.raises(kind, match=words):
        stack.layout(file)


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
def test_an_unreadable_file_is_an_access_error(stack, file):
    write(file, {"x": 1}).chmod(0)
    with pytest.raises(errors.AccessError):
        stack.layout(file)


def test_links_lead_to_one_layout_and_are_checked_again(stack, file):
    target = file.parent / "sub" / "b.h5"
    write(target, {"g/real": [1], "g/near": h5py.SoftLink("real")})
    links = {"g/x": h5py.SoftLink("/out/near"), "out": h5py.ExternalLink("sub/b.h5", "/g")}
    write(file, links)
    layout = stack.check(file, "g/x")
    assert (layout.file.path, layout.path) == (bytes(target), b"/g/real")
    assert stack.layout(file, "out/real") == layout
    write(target, {"g/near": [2, 3]})
    assert stack.load(stack.layout(file, "g/x")).tolist() == [2, 3]


def test_a_linked_file_is_looked_for_in_each_clients_folder(stack, file):
    write(file, {"x": h5py.ExternalLink("b.h5", "x")})
    for number in (1, 2):
        cwd = write(file.parent / str(number) / "b.h5", {"x": number}).parent
        assert stack.load(stack.layout(file, cwd=cwd)) == number


def test_attributes_are_h5pys_values(stack, file):
    with h5py.File(write(file, {"e2/x": 1, "e10/x": 1}), "r+") as f:
        for name, value in {"/": "é", "e2": [1.5], "e10": ["a", "b"], "e2/x": np.int8(3)}.items():
            f[name].attrs["note"] = value
        expected = {name: f[name].attrs["note"] for name in (b"/", b"e2", b"e10", b"e2/x")}
    found = stack.catalog.attributes([bytes(file)], [b"/", b"e*", b"e2/x"], b"note", b"/")
    assert [path for _, path, _ in found] == list(expected)
    for _, path, packed in found:
        stack.assert_same(values.unpack(packed), expected[path])
    with pytest.raises(errors.MissingDatasetError, match="did you mean 'note'"):
        stack.catalog.attributes([bytes(file)], [b"/"], b"notes", b"/")


def test_a_listing_passes_cycles_and_dangling_links(stack, file):
    links = {"a": h5py.SoftLink("/g"), "g/up": h5py.SoftLink("/"), "s": h5py.SoftLink("/none")}
    write(file, {"g/x10": 1, "g/x9": 1, "null": h5py.Empty("f4")} | links)
    listed = stack.catalog.listing(bytes(file), None, b"/")
    expected = [(b"/g/x9", True), (b"/g/x10", True), (b"/null", False)]
    assert [(each.name, each.failure is None) for each in listed] == expected
    assert [each.name for each in stack.catalog.listing(bytes(file), b"g/x9", b"/")] == [b"g/x9"]


def test_identical_calls_do_the_work_once(workers, file):
    write(file, {"x": 1})
    calls, barrier = [], threading.Barrier(6)

    class Counting:
        def call(self, request):
            calls.append(request)
            return workers.call(request)

    def describe(_):
        barrier.wait()
        return catalog.describe([bytes(file)], [b"x"], b"/")[0].layout

    catalog = Catalog(Counting())
    with ThreadPoolExecutor(6) as threads:
        assert len({id(layout) for layout in threads.map(describe, range(12))}) == len(calls) == 1


def virtual(file, source):
    layout = h5py.VirtualLayout((1,), "i8")
    layout[:] = h5py.VirtualSource(str(source), "x", (1,))
    with h5py.File(file, "w") as f:
        f.create_virtual_dataset("x", layout)
    return file


def external(file, target):
    with h5py.File(file, "w") as f:
        f.create_dataset("x", (1,), "i8", external=[(str(target), 0, 8)])


WAYS = {
    "symlink": lambda file, target: file.symlink_to(target),
    "link": lambda file, target: write(file, {"x": h5py.ExternalLink(str(target), "x")}),
    "relative link": lambda file, target: write(
        file, {"x": h5py.ExternalLink(os.path.relpath(target, file.parent), "x")}
    ),
    "virtual": virtual,
    "nested": lambda file, target: virtual(file, virtual(file.with_name("inner.h5"), target)),
    "external": external,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_roots_hide_even_whether_a_file_exists(make_stack, tmp_path, way):
    (root := tmp_path / "root").mkdir()
    target = tmp_path / "root-not" / "secret.h5"
    WAYS[way](root / "a.h5", target)
    stack, messages = make_stack(roots=[root]), []
    for _ in range(2):
        with pytest.raises(errors.AccessError) as caught:
            stack.layout(root / "a.h5")
        messages.append(str(caught.value))
        write(target, {"x": [1]})
    assert messages[0] == messages[1]
    wider = make_stack(roots=[root, target.parent])
    assert wider.load(wider.layout(root / "a.h5")).shape == (1,)


def test_a_source_that_appears_outside_the_roots_later_is_not_served(make_stack, tmp_path):
    (root := tmp_path / "root").mkdir()
    stack = make_stack(roots=[root])
    layout = stack.layout(virtual(root / "a.h5", "late.h5"), cwd=root)
    (root / "late.h5").symlink_to(write(tmp_path / "secret.h5", {"x": [42]}))
    loaded, failed = stack.attempt(layout)
    assert failed
    assert loaded[0] != 42
    assert "secret" not in str(failed[0])
