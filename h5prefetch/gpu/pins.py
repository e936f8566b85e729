"""The page-locked ranges of one host segment, in this process."""

import contextlib

from h5prefetch.errors import DeviceError
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.system.memory import HostSegment


class Pins:
    """A slot's extent is reused and freed whole, so its offset names it."""

    def __init__(self, gpu: Gpu, segment: HostSegment) -> None:
        self._gpu, self._pointer = gpu, segment.pointer
        self._bytes: object = segment.bytes
        """Keeps the segment mapped until its ranges have been let go."""
        self._locked: dict[int, bool] = {}

    def pin(self, offset: int, nbytes: int) -> None:
        """Raises DeviceError the first time that a range cannot be locked."""
        if offset not in self._locked:
            self._locked[offset] = False
            self._gpu.register(self._pointer + offset, nbytes)
            self._locked[offset] = True

    def unpin(self, offset: int) -> None:
        """Call this once a range's pages are replaced: the GPU would go on reading the old ones."""
        if self._locked.pop(offset, False):
            with contextlib.suppress(DeviceError):  # A ruined context has nothing to let go of.
                self._gpu.unregister(self._pointer + offset)

    def close(self) -> None:
        for offset in list(self._locked):
            self.unpin(offset)
        self._bytes = None
