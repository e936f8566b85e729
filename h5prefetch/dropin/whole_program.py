"""What `h5prefetch run` does in each process that imports torch."""

import os
import sys
from multiprocessing import util

from h5prefetch.dropin import adoption

NO_FORESIGHT = "H5PREFETCH_NO_FORESIGHT"


def begin() -> None:
    adoption.adopt_all(not os.environ.get(NO_FORESIGHT), _summarise_at_exit)


def _summarise_at_exit() -> None:
    # Unlike atexit's, this runs in a rank that multiprocessing has started too.
    util.Finalize(None, _summarise, exitpriority=0)


def _summarise() -> None:
    from h5prefetch.dropin.record import total

    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    name = "h5prefetch" if rank is None else f"h5prefetch, rank {rank}"
    sys.stderr.write("".join(f"{name}: {line}\n" for line in total.summary()))
