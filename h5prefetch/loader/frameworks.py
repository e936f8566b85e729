"""Where a program or a framework counts on torch's loader, and a `Loader` differs.

Each argument that it cannot honour has a remedy. No framework asks first, so they are known by who
is calling.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, Self

from h5prefetch.dataset.binding import Binding
from h5prefetch.dataset.fields import Index
from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.order.cursor import Cursor
from h5prefetch.user import arguments

_LIGHTNING = "lightning.pytorch", "pytorch_lightning"
OTHER_LOADER = "h5prefetch.DataLoader, which is torch's and takes the same Dataset"
_ARGUMENTS: dict[str, tuple[Any, str]] = {
    "collate_fn": (
        None,
        "batches come stacked, so give transform= a function of a whole batch, and "
        "Field(ragged=True) for samples of unequal shapes",
    ),
    "generator": (
        None,
        "give seed=generator.initial_seed(), or for torch's very order, "
        "sampler=RandomSampler(dataset, generator=generator)",
    ),
    "prefetch_factor": (
        None,
        "leave it out, since the daemon reads as far ahead as its budget allows; lookahead= limits "
        "that",
    ),
    "persistent_workers": (False, "leave it out, since the daemon and its cache always persist"),
    "worker_init_fn": (
        None,
        "there are no worker processes, so do that work once before the loop, and seed "
        "augmentation from a Seed() field",
    ),
    "multiprocessing_context": (None, "leave it out, since num_workers are threads"),
    "pin_memory_device": ("", "give pin_memory=True alone, or device= for batches on a GPU"),
    "in_order": (True, "leave it out, since batches always come in order"),
}
"""torch's default, which asks for nothing, and what to do about any other value."""

TORCH_NAMES = frozenset(_ARGUMENTS)


class OwnOrder:
    """Stands where a `DataLoader` has its batch sampler, so that a framework can name the epoch.

    Lightning restores no loader's state from a checkpoint at an epoch's end. All it does is call
    `batch_sampler.sampler.set_epoch()`.
    """

    def __init__(self, cursor: Cursor[Binding]) -> None:
        self._cursor = cursor

    def __len__(self) -> int:
        return self._cursor.ordering.batches()

    @property
    def sampler(self) -> Self:
        return self

    def set_epoch(self, epoch: int) -> None:
        self._cursor.name_epoch(arguments.integer(epoch, "epoch", least=0))


def check_torch_arguments(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in _ARGUMENTS:
            raise ArgumentTypeError(f"Loader got an unexpected keyword argument {name!r}")
        default, remedy = _ARGUMENTS[name]
        if value is not None and value != default:
            raise ArgumentTypeError(f"a Loader takes no {name}; {remedy}")


def check_batch_size(batch_size: Any) -> None:
    if batch_size is None:
        raise ArgumentTypeError(
            "a Loader always makes batches, so batch_size cannot be None; give a sampler of index "
            "lists as batch_sampler= with no batch_size, or index the Dataset for single samples"
        )


def check_missing_attribute(name: str) -> None:
    """Accelerate copies a loader's settings to one of torch's, with defaults for those it lacks."""
    if name == "prefetch_factor" and any(_callers("accelerate.data_loader")):
        raise UsageError(
            "Accelerate cannot rebuild a Loader to skip batches; resume with its state_dict() and "
            f"load_state_dict(), or use {OTHER_LOADER}"
        )


def restore_state() -> None:
    """Lightning skips a checkpoint's loader states if it has set the loaders up before reading it.

    Asking for `estimated_stepping_batches`, as a schedule of learning rates does, makes it so.
    """
    for package in _LIGHTNING:
        for frame in _callers(f"{package}.loops.fit_loop"):
            loop: Any = frame.f_locals.get("self")
            if getattr(loop, "_combined_loader_states_to_load", None):
                loop._load_combined_loader_states()
                return


def check_loop(leaves: Iterable[object]) -> None:
    """A prediction writer gets an empty list of indices, and so would write nothing by them."""
    if any(isinstance(leaf, Index) for leaf in leaves):
        return
    for package in _LIGHTNING:
        for frame in _callers(f"{package}.loops.prediction_loop"):
            callbacks = getattr(
                getattr(frame.f_locals.get("self"), "trainer", None), "callbacks", ()
            )
            writer = sys.modules[f"{package}.callbacks"].BasePredictionWriter
            if any(isinstance(each, writer) for each in callbacks):
                raise UsageError(
                    "Lightning gives a prediction writer no batch indices from a Loader; add an "
                    f"Index() field and take them from the batch, or use {OTHER_LOADER}"
                )


def _callers(module: str) -> Iterator[FrameType]:
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back
