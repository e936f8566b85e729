"""`Loader`: batches of a dataset, in order and ahead of time."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from h5prefetch.client import ranks
from h5prefetch.client.delivery import Delivery
from h5prefetch.client.endpoint import PATIENCE_SECONDS
from h5prefetch.client.waits import Timing
from h5prefetch.dataset import concat
from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.dataset import Dataset
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.loader import frameworks, transforms
from h5prefetch.loader.epochs import Epoch, Loops
from h5prefetch.loader.prefetch import Prefetcher
from h5prefetch.model.sizes import parse_size
from h5prefetch.model.status import ClientStatus
from h5prefetch.order import samplers, seeds
from h5prefetch.order.cursor import Cursor
from h5prefetch.order.ordering import Ordering
from h5prefetch.order.state import Kind
from h5prefetch.user import arguments
from h5prefetch.user.outputs import resolve

if TYPE_CHECKING:
    from torch.utils.data import ConcatDataset, Subset

_FAREWELL_SECONDS = 5.0
"""How long `close` waits for the last figures, unless the timeout is shorter."""
_HELD_SLOTS = 3
"""The batch in hand, the one before it, and one that the user keeps."""
_SHOWN = frozenset({"dataset", "batch_size", "sampler", "batch_sampler", "drop_last"})
"""The arguments that are attributes too."""
_NOT_SHOWN = frameworks.TORCH_NAMES | {
    *("shuffle", "seed", "shuffle_buffer", "lookahead", "shard", "even", "output", "device"),
    *("pin_memory", "transform", "num_workers", "timeout", "strict_resume"),
}


class Loader:
    """Iterates over batches. Each `for` loop is the next epoch.

    A batch is the user's for as long as any view of it lives: writable, and never overwritten.

    Args:
        shuffle: True for a full shuffle from `seed` and the epoch. "chunks" mixes shuffled blocks
            through `shuffle_buffer`, so that each chunk is read once.
        sampler, batch_sampler: Any iterable of indices, or of index lists. Its order is kept.
        seed: Of the shuffle, boxes and `Seed()`. None picks one that the ranks agree on. The
            default is 0, and a new one for each later loader that would repeat a shuffle.
        lookahead: The most batches to ask the order for ahead, for samplers that adapt.
        shard: True takes this rank's share in a distributed run; `(rank, world_size)` names it.
        even: Whether ranks are padded with repeats, or trimmed under `drop_last`, to one length.
        strict_resume: False accepts a state whose place cannot be kept, as after files were added.
        output: "numpy", "torch", "cupy" or "jax". By default NumPy, or CuPy on a GPU.
        device: "cuda" or "cuda:N" delivers into GPU memory.
        pin_memory: Page-lock host batches, so that copies to a GPU are asynchronous.
        transform: A function on each batch, run on `num_workers` threads, or in the loop if 0.
        timeout: Seconds to wait for one batch. 0 is no limit.
        torch_arguments: `DataLoader`'s others. Any but its default is refused with the remedy.
    """

    def __init__(
        self,
        dataset: "Dataset | ConcatDataset[Any] | Subset[Any]",
        batch_size: int = 1,
        shuffle: bool | Literal["chunks"] | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        *,
        drop_last: bool = False,
        seed: int | None = seeds.DEFAULT,
        shuffle_buffer: int | str = "1GiB",
        lookahead: int | None = None,
        shard: bool | tuple[int, int] = False,
        even: bool = True,
        strict_resume: bool = True,
        output: Literal["numpy", "torch", "cupy", "jax", "dlpack"] | None = None,
        device: Any = "cpu",
        pin_memory: bool = False,
        transform: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        timeout: float = 0,
        **torch_arguments: Any,
    ) -> None:
        data = self._data = concat.plain(dataset)
        frameworks.check_torch_arguments(torch_arguments)
        frameworks.check_batch_size(batch_size)
        share = ranks.parse(shard)
        if transform is not None and not callable(transform):
            raise ArgumentTypeError(f"transform must be a function, not {transform!r}")
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise UsageError(f"timeout must be a number of seconds, or 0 for none, not {timeout!r}")
        size = arguments.integer(batch_size, "batch_size", least=1)
        kind = _order_kind(shuffle, sampler, batch_sampler, share, size != 1 or drop_last)
        self.dataset = dataset
        self.batch_size = None if batch_sampler is not None else size
        self.drop_last = drop_last
        self._lookahead = (
            None if lookahead is None else arguments.integer(lookahead, "lookahead", 0)
        )
        workers = arguments.integer(num_workers, "num_workers", least=0)
        self._workers = 0 if transform is None else workers
        self._transform, self._timeout = transform, 0 if math.isinf(timeout) else timeout
        self._target = output, device, pin_memory, data._binding.in_place
        self._delivery: Delivery | None = _delivery(*self._target)

        if data._used:
            data._refresh()
        data._used = True
        ordering = Ordering[Binding](
            data._binding,
            data._indices,
            kind,
            sampler if batch_sampler is None else batch_sampler,
            size,
            bool(drop_last),
            0 if seed is None else int(arguments.integer(seed, "seed")),
            _buffer_bytes(shuffle_buffer),
            share,
            bool(even),
            is_seed_given=seed is not None and seed is not seeds.DEFAULT,
            strict_resume=bool(strict_resume),
            output=output,
            may_repeat=seed is seeds.DEFAULT,
        )
        if seed is None:
            ordering.pick_seed()
        self._cursor = Cursor(ordering)
        self.sampler = sampler
        has_epochs = batch_sampler is None and not ordering.one_shot
        self.batch_sampler = frameworks.OwnOrder(self._cursor) if has_epochs else batch_sampler
        self._loops: Loops | None = None
        self._last_stats: ClientStatus | None = None

    if not TYPE_CHECKING:  # Or a type checker would allow any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            """A setting that is assigned later would be ignored in silence."""
            fault = (
                f"assigning {name} does not change a Loader; make a new one, and call set_epoch() "
                "or load_state_dict() on it"
            )
            if name in _SHOWN and "_last_stats" in vars(self):
                if not _is_same(getattr(self, name), value):
                    raise FixedError(fault)
                return
            if name in _NOT_SHOWN and type(self) is Loader:  # A subclass may have its own use.
                raise FixedError(fault)
            super().__setattr__(name, value)

        def __getattr__(self, name: str) -> Any:
            frameworks.check_missing_attribute(name)
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        """Keras shows this when it refuses one."""
        return f"<h5prefetch.Loader; where a torch loader is needed, use {frameworks.OTHER_LOADER}>"

    def __iter__(self) -> Iterator[Any]:
        frameworks.check_loop(self._data._recipe.leaves)
        return Epoch(self._start)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, on this rank."""
        return self._cursor.ordering.batches()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loops": None, "_delivery": None}

    @property
    def epoch(self) -> int:
        """The epoch that is running, or else the next one."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop this epoch, and tell the sampler. A loaded place in it is kept."""
        self._cursor.set_epoch(arguments.integer(epoch, "epoch", least=0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as plain JSON values."""
        return self._cursor.save()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next loop go on from a saved position. Skipped data is not read."""
        self._cursor.load(state_dict)
        if loops := self._own_loops():
            with loops.lock:
                loops.forget()

    def stats(self) -> dict[str, Any]:
        """This loader's figures, with its `bottleneck` and the `remedy` for that."""
        if loops := self._own_loops():
            with loops.lock:
                self._last_stats = loops.source.stats(PATIENCE_SECONDS) or self._last_stats
        status = self._last_stats or ClientStatus(pid=os.getpid())
        timing = loops.source.timing if loops else Timing()
        return msgspec.structs.asdict(status) | timing.figures()

    def close(self) -> None:
        """Give the window back. Batches stay valid, and a later loop opens a new one."""
        if loops := self._own_loops():
            with loops.lock:
                seconds = min(_FAREWELL_SECONDS, self._timeout or math.inf)
                self._last_stats = loops.source.stats(seconds) or self._last_stats
                loops.close()

    def _own_loops(self) -> Loops | None:
        return self._loops if self._loops and self._loops.pid == os.getpid() else None

    def _start(self) -> Loops:
        if loops := self._own_loops():
            return loops
        frameworks.restore_state()
        dataset, transform, workers = self._data, self._transform, self._workers
        self._delivery = self._delivery or _delivery(*self._target)
        hold = _HELD_SLOTS + transforms.depth(workers)
        source = Prefetcher(
            dataset._endpoint, self._cursor, self._delivery, hold, self._lookahead, self._timeout
        )
        self._loops = Loops(dataset, self._cursor, source, transform, workers)
        return self._loops


class FixedError(UsageError, AttributeError):
    """An assignment to a loader's setting."""


def _delivery(output: str | None, device: Any, pin_memory: bool, in_place: bool) -> Delivery:
    name, on_gpu = resolve(output, device)
    if not (on_gpu or pin_memory):
        return Delivery(name)
    # Imported only here, so that a loop over host batches never loads CUDA.
    from h5prefetch.gpu.client import delivery

    if not on_gpu:
        return delivery.Pinned(name)
    return delivery.OnDevice(name, device) if in_place else delivery.Uploaded(name, device)


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, frameworks.OwnOrder) and new is None:
        return True
    return old is new or (isinstance(old, int) and isinstance(new, Integral) and old == int(new))


def _order_kind(shuffle: Any, sampler: Any, batch_sampler: Any, shard: Any, batching: bool) -> Kind:
    if shuffle not in (None, False, True, "chunks"):
        raise UsageError(f'shuffle must be False, True or "chunks", not {shuffle!r}')
    if sampler is None and batch_sampler is None:
        return "chunks" if shuffle == "chunks" else "shuffle" if shuffle else "sequential"
    name: Kind = "sampler" if batch_sampler is None else "batch_sampler"
    given = sampler if batch_sampler is None else batch_sampler
    if not isinstance(given, Iterable) and not hasattr(given, "__getitem__"):
        raise ArgumentTypeError(f"{name} must be an iterable of indices, not {given!r}")
    if shuffle:
        raise UsageError(f"{name} decides the order, so it cannot go with shuffle; leave that out")
    for each in samplers.nested(given):
        if shard and shard != (0, 1) and getattr(each, "num_replicas", 1) > 1:
            raise UsageError(
                f"a {type(each).__name__} already gives each rank its share, which shard would "
                "divide again; leave out shard"
            )
    if batch_sampler is not None and (sampler is not None or batching):
        raise UsageError(
            "batch_sampler makes the batches, so it cannot go with batch_size, sampler or "
            "drop_last; leave those out"
        )
    return name


def _buffer_bytes(size: int | str) -> int:
    if isinstance(size, str) and "%" in size:
        raise UsageError(
            f"shuffle_buffer={size!r} would make the order depend on the machine; give a size such "
            'as "1GiB"'
        )
    return max(
        1, parse_size(size if isinstance(size, str) else arguments.integer(size, "shuffle_buffer"))
    )
