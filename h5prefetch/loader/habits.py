"""What users of torch's `DataLoader` do that a `Loader` cannot honour, each with its remedy."""

from collections.abc import Mapping
from typing import Any

from h5prefetch.errors import ArgumentTypeError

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

ARGUMENT_NAMES = frozenset(_ARGUMENTS)


def check_arguments(given: Mapping[str, Any]) -> None:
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
