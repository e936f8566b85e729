"""The GPUs that the daemon delivers to. CUDA is loaded when a client first asks for one."""

import asyncio
from concurrent.futures import Future
from functools import partial

from h5prefetch.daemon.claims import Shares
from h5prefetch.daemon.config import DEFAULT_DEVICE_CACHE, Config
from h5prefetch.daemon.device_window import PATIENCE_SECONDS, DeviceWindow, PinnedWindow
from h5prefetch.daemon.engine import Engine
from h5prefetch.daemon.listener import Peer
from h5prefetch.daemon.served_window import ServedWindow
from h5prefetch.errors import UsageError
from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.daemon.memory import GpuMemory
from h5prefetch.gpu.daemon.uploads import DirectReads
from h5prefetch.model.status import DeviceStatus
from h5prefetch.planner.window import Lane
from h5prefetch.storage import kvikio_library
from h5prefetch.storage.backend import Backend
from h5prefetch.wire import protocol


class Devices:
    def __init__(self, config: Config, backend: Backend, engine: Engine, shares: Shares) -> None:
        self._config, self._backend, self._engine, self._shares = config, backend, engine, shares
        self._opening: dict[str, Future[GpuMemory]] = {}
        self._memories: dict[str, GpuMemory] = {}
        self._direct: DirectReads | None = None
        self._daemons: dict[str, int] = {}
        """How many of this user's daemons share each GPU's default budget."""
        self._closing: set[asyncio.Future[None]] = set()

    async def window(
        self, request: protocol.Open, lanes: list[Lane], peer: Peer, remote: bool
    ) -> ServedWindow:
        """Rows of `remote` files always go by way of the host."""
        if request.device is None:
            kind = PinnedWindow if request.pinned else ServedWindow
            return kind(self._engine, request, lanes, peer)
        if not request.planned:
            raise UsageError("only a loader can have its batches delivered to a GPU")
        gpu_memory = self._memories.get(request.device) or await self._open(request.device)
        if self._closing:  # The loader before this one may still have the room that it needs.
            await asyncio.wait(self._closing, timeout=PATIENCE_SECONDS)
        served = DeviceWindow(self._engine, request, lanes, peer, self._closing)
        await served.start(gpu_memory, None if remote else self._direct)
        return served

    def resize(self, config: Config) -> None:
        self._config = config
        for gpu_memory in self._memories.values():
            self._engine.pool.submit(self._resize, gpu_memory)

    def status(self) -> list[DeviceStatus]:
        return [gpu_memory.status() for gpu_memory in self._memories.values()]

    async def _open(self, uuid: str) -> GpuMemory:
        """A driver that hangs keeps one thread, however many clients ask."""
        if uuid not in self._opening:
            self._opening[uuid] = driver.in_background(partial(self._start, uuid))
        opening = self._opening[uuid]
        try:
            gpu_memory = await asyncio.wait_for(asyncio.wrap_future(opening), driver.START_SECONDS)
        except TimeoutError:
            raise driver.never_started() from None
        finally:
            if opening.done() and opening.exception():
                self._opening.pop(uuid, None)
        if uuid not in self._memories:
            self._memories[uuid] = gpu_memory
            if self._config.device_cache == DEFAULT_DEVICE_CACHE:
                self._shares.take(uuid, f"gpu {uuid}", partial(self._share, uuid))
            gpu_memory.budget.limit = self._limit(gpu_memory.gpu)
        return gpu_memory

    def _start(self, uuid: str) -> GpuMemory:
        gpu, reader = Gpu.by_uuid(uuid), self._backend.device
        if reader is None or (least := self._backend.least_device_row) is None:
            return GpuMemory(gpu, self._limit(gpu))
        self._direct = DirectReads(reader, least)
        return GpuMemory(gpu, self._limit(gpu), kvikio_library.start_cufile() or 0)

    def _share(self, uuid: str, daemons: int) -> None:
        if self._daemons.get(uuid, 1) != daemons:
            self._daemons[uuid] = daemons
            self.resize(self._config)

    def _resize(self, gpu_memory: GpuMemory) -> None:
        gpu_memory.resize(self._limit(gpu_memory.gpu))

    def _limit(self, gpu: Gpu) -> int:
        shared = self._config.device_cache == DEFAULT_DEVICE_CACHE
        limit = self._config.device_budget(gpu.index, gpu.uuid, gpu.total_memory)
        return limit // self._daemons.get(gpu.uuid, 1) if shared else limit
