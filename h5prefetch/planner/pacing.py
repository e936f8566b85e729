"""When to visit a unit: as late as the trainer allows, and no later than waiting pays.

A visit serves every slot in the window. The later it comes, the further the window has rolled and
the fewer visits an epoch takes. So a unit is due when one of these holds:

- All the uses of its band are in the window already, or no more slots are coming.
- Its deadline, the first slot that needs it, is a short lead away.
- At the measured speeds of the trainer and the decoders, the work with earlier deadlines could not
  otherwise end in time. This spreads a sweep over the trainer's steps, where it costs no waiting.

A trainer that takes next to no time has no steps to hide work in. Its units wait until they are
asked for, which takes the fewest visits.
"""

from bisect import bisect_right

import numpy as np

from h5prefetch.model.arrays import Array
from h5prefetch.planner import tuning
from h5prefetch.planner.window import Lane


def slack(lane: Lane) -> int:
    """How many slots may pass between two looks at a long window, which cost its length each."""
    return len(lane.window.slots) // tuning.LOOKS


def awaits_plans(lane: Lane) -> bool:
    """Whether enough slots are about to be admitted that a round should serve them too."""
    waiting = lane.window.waiting
    return len(waiting) > slack(lane) and waiting[0].packing > 0


def due(lane: Lane, deadlines: Array, rivals: int) -> int:
    """How many of the units with these ascending deadlines are due."""
    window = lane.window
    if (window.ended and not window.waiting) or not window.planned or not lane.span:
        return len(deadlines)
    settled = _last_settled(lane)
    if settled is not None:
        return int(deadlines.searchsorted(max(settled, window.wanted), "right"))

    length = next(reversed(window.slots)) + 1 - window.wanted
    lead = sum(length > each for each in tuning.LEAD_LENGTHS) + length // tuning.LEAD_SHARE
    now = window.wanted + slack(lane)
    steady = len(deadlines) / max(1, length - lead)
    capacity = 0.0
    if lane.unit_seconds:
        capacity = tuning.DECODING_MARGIN * window.step_seconds / lane.unit_seconds / rivals
    soon = int(deadlines.searchsorted(now + lead, "right"))
    if capacity < tuning.NEGLIGIBLE_STEP * steady:
        # The lead keeps the threads fed, but is of no use to a sweep that is all due at once.
        return soon if 2 * soon < len(deadlines) else int(deadlines.searchsorted(now, "right"))
    steps = np.arange(1, max(2, length - lead + 1))
    late = deadlines.searchsorted(now + lead + steps, "right") - steps * max(capacity, steady)
    return max(soon, int(late.max()))


def _last_settled(lane: Lane) -> int | None:
    """The last slot whose bands have no use beyond the window, if the window is that long."""
    window = lane.window
    first = next(iter(window.slots))
    horizon = window.admitted_samples - lane.span
    count = bisect_right(
        range(first, first + len(window.slots)), horizon, key=lambda n: window.slots[n].end_sample
    )
    return first + count - 1 if count else None
