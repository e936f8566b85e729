"""`DataLoader`: torch's, with the same batches sooner."""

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

from h5prefetch.dropin import adoption, insides
from h5prefetch.dropin.adoption import RECORD
from h5prefetch.dropin.record import Record


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """torch's `DataLoader`, with its arguments, its batches and its random state.

    Args:
        foresight: Whether to prefetch the reads that follow from the sampler's coming indices.
            None of your code runs early or twice either way.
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
        insides.hook_h5py()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn":
            value = adoption.Marked(value, vars(self)[RECORD], self.dataset)
        elif name == "foresight":
            vars(self)[RECORD].foresight = bool(value)
        super().__setattr__(name, value)

    def stats(self) -> dict[str, Any]:
        """The shares of reads that were `served` and `foreseen` so far, and why not the rest."""
        record: Record = vars(self)[RECORD]
        return record.ledger.figures(record.aside)


insides.hook_h5py()
