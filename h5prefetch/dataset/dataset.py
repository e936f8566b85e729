"""`Dataset`: files and fields, as numbered samples."""

import contextlib
import copy
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from h5prefetch.client.endpoint import Endpoint
from h5prefetch.client.leases import clear_frames
from h5prefetch.dataset import files as paths
from h5prefetch.dataset import splits, statistics, subclasses
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.by_index import IndexReader
from h5prefetch.dataset.fields import Attr, Field, Leaf, Mask, flatten
from h5prefetch.dataset.files import Files
from h5prefetch.dataset.findings import Recipe
from h5prefetch.dataset.locating import Locator, Part
from h5prefetch.dataset.sorts import Agreement
from h5prefetch.errors import ArgumentTypeError, ChangedError, UsageError
from h5prefetch.model.arrays import Array
from h5prefetch.system import in_use
from h5prefetch.user import arguments
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection


class Dataset:
    """Samples from HDF5 files. It holds no open file, so it pickles and survives `fork`.

    Args:
        files: A path, URL or glob, or a list. A glob sorts naturally; a list keeps its order.
        fields: One field, or tuples and dicts of them. A batch has the same structure.
        episodes: The first row of each episode. Windows stay inside their episode.
        length: The number of samples, where no field sets it.
        socket: The daemon to use. By default, a running service or one that starts by itself.
        storage_options: Credentials and settings for the files that are URLs.
    """

    def __init__(
        self,
        files: Files | None,
        fields: Any,
        *,
        episodes: ArrayLike | None = None,
        length: int | None = None,
        socket: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        leaves, self._build = flatten(fields)
        self._recipe = Recipe(
            leaves,
            _lookups(files, leaves, storage_options),
            None if episodes is None else arguments.integers(episodes, "episodes"),
            None if length is None else arguments.integer(length, "length", least=0),
        )
        self._endpoint = Endpoint.find(socket)
        self._indices: Array | None = None
        """For a subset, its samples' numbers in the whole."""
        self._used = False
        self._local = threading.local()
        self._refresh()

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<h5prefetch.Dataset of {len(self)} samples: {self._build(self._recipe.leaves)}>"

    def __getitem__(self, index: Any) -> Any:
        """One sample with no batch axis, or a batch for a list, an array, a slice or a mask."""
        if isinstance(index, tuple):
            raise UsageError("a Dataset takes one index or a list of them; use select= for axes")
        if isinstance(index, slice | list) or np.ndim(index):
            return self._build(self._read(index, each=False)[0])
        indices = [arguments.integer(index, "an index")]
        if self._defers_to("__getitems__", "__getitem__"):
            return self.__getitems__(indices)[0]
        return self._build(self._read(indices, each=True)[0])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A list of samples from a single request, which is how torch's `DataLoader` asks."""
        if self._defers_to("__getitem__", "__getitems__"):
            return [self[index] for index in indices]
        return list(map(self._build, self._read(indices, each=True)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    @property
    def spec(self) -> Any:
        """Each field's sample `shape` and `dtype`, in the structure of the fields."""
        return self._build(self._binding.specs)

    @property
    def parts(self) -> list[Part]:
        """The first stored field's parts. In a subset they are those of the whole."""
        return Locator(self._binding).parts()

    def locate(self, samples: ArrayLike) -> tuple[Array, Array]:
        """For each sample: its place in `parts`, and its row within that part as it is stored."""
        numbers = self._whole_numbers(arguments.samples(np.ravel(samples), self._bound))
        part, row = self._locate(numbers)
        return part.reshape(np.shape(samples))[()], row.reshape(np.shape(samples))[()]

    def subset(self, indices: ArrayLike | slice) -> Self:
        """A dataset of these samples, in this order."""
        if self._own_reader():
            return cast(Self, subclasses.subset(self, arguments.samples(indices, len(self))))
        subset = copy.copy(self)
        subset._indices = self._whole_numbers(arguments.samples(indices, self._bound))
        if len(subset) != subset._count:
            raise UsageError(
                f"{type(self).__name__} overrides __len__, so a subset of {subset._count} samples "
                f"would claim {len(subset)}; use subset() in place of the override"
            )
        return subset

    def split(
        self,
        sizes: Sequence[float],
        by: Literal["sample", "part", "file", "time"] | None = None,
        seed: int = 0,
    ) -> list[Self]:
        """Disjoint subsets that cover this dataset, the same in every run and release.

        Args:
            sizes: Fractions of the samples, or whole numbers of whatever `by` names.
            by: "part" or "file" keeps the samples of each of `parts`, or of each file, together.
                "time" makes consecutive runs, and leaves out the samples whose windows reach into
                the next. "sample" is the default, unless windows overlap.
        """
        seed = arguments.integer(seed, "seed")
        numbers, whole = self._owners("sample"), by in ("part", "file")
        # A subclass that counts its own samples has no rows that we know of.
        reach = self._binding.reach(numbers, whole) if len(self) == self._count else ()
        if by == "time":
            return [self.subset(each) for each in splits.in_order(numbers, sizes, reach)]
        if by is None:
            splits.check_apart(numbers, reach)
        by = by or "sample"
        sets = splits.split(self._owners(by), sizes, seed, by)
        if whole:
            splits.check_sets_apart(sets, reach, by)
        return [self.subset(each) for each in sets]

    def statistics(self, keep: Any = None) -> Any:
        """Each field's `count`, `mean`, `std`, `min` and `max`, in the structure of the fields.

        It takes one pass in the order of the files. NaNs are left out, and a field that is not
        real numbers gives None.

        Args:
            keep: Axes of a sample to keep, such as its channels, in the fields that have them. A
                dict names them field by field.
        """
        if (method := self._own_reader()) or len(self) != self._count:
            raise ArgumentTypeError(
                f"{type(self).__name__} overrides {method or '__len__'}, which statistics() never "
                "calls; ask a plain Dataset of the same fields"
            )
        in_use.settle(self._binding.inodes)
        self._refresh()
        scan = statistics.Scan(self._endpoint, self._binding, self._indices)
        names = list(map(repr, self._recipe.leaves))
        return statistics.gather(scan, self._binding.specs, names, self._build, keep)

    def _locate(self, numbers: Array) -> tuple[Array, Array]:
        return Locator(self._binding).locate(numbers)

    def _owners(self, by: str) -> Array:
        """For each sample, a number that it shares with those that a split keeps it with."""
        samples = np.arange(len(self))
        if by == "sample":
            return samples if self._own_reader() else self._whole_numbers(samples)
        if by not in ("part", "file"):
            raise UsageError(f'by must be "sample", "part", "file" or "time", not {by!r}')
        numbers: dict[Any, int] = {}
        keys = (part.file if by == "file" else place for place, part in enumerate(self.parts))
        owners: Array = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        return owners.take(self.locate(samples)[0])

    @property
    def _count(self) -> int:
        """The samples that there are, whatever a subclass's `__len__` says."""
        return self._binding.count if self._indices is None else len(self._indices)

    @property
    def _bound(self) -> int:
        """A subclass that reads by itself counts its own samples, and may ask for any of ours."""
        return self._count if self._own_reader() else min(self._count, len(self))

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Dataset, method)

    def _own_reader(self) -> str | None:
        """The method with which a subclass reads samples, if it has one."""
        return next(filter(self._overrides, ("__getitem__", "__getitems__")), None)

    def _defers_to(self, theirs: str, ours: str) -> bool:
        """An override of one method serves both, unless it is that override which is asking."""
        return self._overrides(theirs) and not (
            self._overrides(ours) or subclasses.is_inside(self, theirs)
        )

    def _whole_numbers(self, samples: Array) -> Array:
        return samples if self._indices is None else self._indices[samples]

    def _refresh(self) -> None:
        """Bind the fields to the files as they are now."""
        binding = self._endpoint.ask(self._bind)
        if self._indices is not None and self._indices.max(initial=-1) >= binding.count:
            raise ChangedError(
                f"the files have changed, and now hold {binding.count} samples, too few "
                "for this subset; make a new Dataset"
            )
        self._binding = binding

    def _bind(self, connection: Connection, agreements: Sequence[Agreement] = ()) -> Binding:
        return Binding(self._recipe, connection, agreements)

    def _read(self, indices: Any, each: bool) -> list[list[Any]]:
        self._used = True
        in_use.settle(self._binding.inodes)
        try:
            with contextlib.suppress(ChangedError):
                return self._read_once(indices, each)
            self._refresh()
            return self._read_once(indices, each)
        except BaseException as error:
            clear_frames(error)
            raise

    def _read_once(self, indices: Any, each: bool) -> list[list[Any]]:
        local = arguments.samples(indices, self._bound)
        reader: IndexReader | None = getattr(self._local, "reader", None)
        if reader is None or not reader.serves(self._binding):
            reader = self._local.reader = IndexReader(self._endpoint, self._binding)
        return reader.read(local, self._whole_numbers(local), each)


def _lookups(
    files: Files | None, leaves: list[Leaf], options: Mapping[str, Any] | None
) -> dict[Field | Attr, protocol.Lookup]:
    cwd = paths.working_directory()
    shared = None
    expanded = {}
    lookups = {}
    for each in leaves:
        leaf = each.field if isinstance(each, Mask) else each
        if not isinstance(leaf, Field | Attr):
            continue
        if leaf.files is None and shared is None:
            if files is None:
                raise UsageError(f"{leaf} has no files; give them to it or to the Dataset")
            shared = paths.as_paths(files)
        given = leaf.files or shared or ()
        if given not in expanded:
            expanded[given] = paths.expand(given, cwd, options)
        names, storage = expanded[given]
        lookups[leaf] = protocol.Lookup(names, leaf.patterns, cwd, storage)
    return lookups
