"""Where a framework counts on torch's loader, and would fail or mislead with a `Loader`.

None of them asks first, so they are known by who is calling.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from h5prefetch.dataset.fields import Index
from h5prefetch.errors import UsageError

_LIGHTNING = "lightning.pytorch", "pytorch_lightning"
OTHER_LOADER = "h5prefetch.DataLoader, which is torch's and takes the same Dataset"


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
