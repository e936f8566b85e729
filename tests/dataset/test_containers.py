"""Any sequence or mapping serves as an argument, as those of configuration libraries must."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np
import pytest
from daemons import id_file, write

from h5prefetch import Attr, Dataset, Field, read

CUBE = np.arange(4 * 5 * 6).reshape(4, 5, 6)


class Listed(Sequence):
    """Like OmegaConf's list: no subclass of `list`, and what it holds is wrapped too."""

    def __init__(self, items):
        self._items = items

    def __len__(self):
        return len(self._items)

    def __getitem__(self, index):
        return configured(self._items[index])


class Mapped(Mapping):
    def __init__(self, items):
        self._items = items

    def __len__(self):
        return len(self._items)

    def __iter__(self):
        return iter(self._items)

    def __getitem__(self, key):
        return configured(self._items[key])


def configured(value):
    wrap = {list: Listed, dict: Mapped}.get(type(value))
    return wrap(value) if wrap else value


KINDS = [configured, collections.deque, np.array, lambda items: dict.fromkeys(items).keys()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"path": ["a"]},
        {"axis": [2, 0]},
        {"select": [3, 1]},
        {"window": [0, 2]},
        {"rows": [3, 0]},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_field_takes_any_sequence_as_it_takes_a_list(daemon, same, file, kind, arguments):
    write(file, a=CUBE, b=-CUBE)
    wrapped = {name: kind(value) for name, value in arguments.items()}
    field = Field(**{"path": "a", "files": kind([str(file)])} | wrapped)
    same(Dataset(None, field)[:], Dataset(file, Field(**{"path": "a"} | arguments))[:])


@pytest.mark.parametrize("kind", KINDS)
def test_a_dataset_takes_any_sequence(daemon, same, file, kind):
    data = Dataset(kind([str(id_file(file, 6))]), kind(["y", "x"]), episodes=kind([0, 2]))
    assert [part.first_sample for part in data.parts] == [0, 2]
    same(data.subset(kind([5, 1]))[:], [np.array([5, 1]), read(file, "x", kind([5, 1]))])


def test_nested_containers_come_back_as_dicts_and_lists(daemon, same, file):
    data = Dataset(id_file(file, 3), configured({"a": ["y", {"b": "y"}]}))
    same(data[configured([2])], {"a": [np.array([2]), {"b": np.array([2])}]})


def test_a_list_of_lists_selects_along_each_axis(daemon, same, file):
    write(file, a=CUBE)
    same(Dataset(file, Field("a", select=configured([[4, 0], 2])))[:], CUBE[:, [4, 0], 2])
    same(Dataset(file, Field("a", select=(1, configured([5, 2]))))[:], CUBE[:, 1, [5, 2]])


def test_attributes_boxes_and_types_take_them_too(daemon, same, file):
    assert repr(Attr(configured(list("abcde")), "n")) == "Attr(['a', and 4 more], 'n')"
    field = Field(
        "y",
        boxes=lambda samples, _: configured([0, samples.tolist(), samples + 1]),
        dtype=configured({"names": ["n"], "formats": ["f4"]}),
    )
    same(Dataset(id_file(file, 3), field, length=3)[[2]], np.array([[(2,)]], [("n", "f4")]))


def test_a_set_of_files_has_one_order_in_every_process(daemon, tmp_path):
    files = {str(id_file(tmp_path / f"{n}.h5", 1, first=n)) for n in range(12)}
    assert Dataset(files, "y")[:].tolist() == list(range(12))
