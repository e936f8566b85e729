"""`DataLoader`: torch's, with the h5py reads of its dataset served by the daemon."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from h5prefetch.errors import MissingPackageError

try:
    import torch.utils.data
except ModuleNotFoundError as error:
    raise MissingPackageError(
        "h5prefetch.DataLoader is torch's DataLoader, so it needs torch; install that, or use "
        "h5prefetch.Loader"
    ) from error

from h5prefetch.dropin import adoption, versions
from h5prefetch.dropin.adoption import RECORD
from h5prefetch.dropin.record import Record


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """torch's `DataLoader`, with its arguments, its batches and its random state.

    Args:
        foresight: Whether the sampler and `__getitem__` may run ahead of the loop, in sealed
            copies of the process, to learn the coming reads. With False, nothing runs twice.
    """

    # Lightning rebuilds a loader from the names in this signature.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        foresight: bool = True,
        **kwargs: Any,
    ) -> None:
        setattr(self, RECORD, adoption.inherited(collate_fn, dataset) or Record(foresight))
        self.foresight = foresight
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            **kwargs,
        )
        _hook_h5py()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn":
            value = adoption.Marked(value, vars(self)[RECORD], self.dataset)
        elif name == "foresight":
            vars(self)[RECORD].foresight = bool(value)
        super().__setattr__(name, value)

    def stats(self) -> dict[str, Any]:
        """The shares of reads that were `served` and `foreseen` so far, and why not the rest."""
        record: Record = vars(self)[RECORD]
        return record.ledger.figures()


def _hook_h5py() -> None:
    """Early, so that a file object which a dataset opens in its constructor is known too."""
    if "h5py" in sys.modules and not versions.fault("h5py"):
        # With the reader, which each forked worker would otherwise import for itself.
        from h5prefetch.dropin import hooks, reader  # noqa: F401

        hooks.install()


_hook_h5py()
