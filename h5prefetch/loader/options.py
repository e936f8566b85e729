"""Checks a `Loader`'s arguments. Those of torch's that it cannot honour each have a remedy."""

from collections.abc import Iterable, Mapping
from typing import Any

from h5prefetch.errors import ArgumentTypeError, UsageError
from h5prefetch.model.sizes import parse_size
from h5prefetch.order import samplers
from h5prefetch.order.state import Kind
from h5prefetch.user import arguments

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


def order_kind(shuffle: Any, sampler: Any, batch_sampler: Any, shard: Any, batching: bool) -> Kind:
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


def buffer_bytes(size: int | str) -> int:
    if isinstance(size, str) and "%" in size:
        raise UsageError(
            f"shuffle_buffer={size!r} would make the order depend on the machine; give a size such "
            'as "1GiB"'
        )
    return max(
        1, parse_size(size if isinstance(size, str) else arguments.integer(size, "shuffle_buffer"))
    )
