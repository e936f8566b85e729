"""The GPUs that the daemon delivers to. CUDA is loaded when a client first asks for one."""

import asyncio
import threading

from h5prefetch.daemon.config import Config
from h5prefetch.daemon.device_window import PATIENCE_SECONDS, DeviceWindow
from h5prefetch.daemon.engine import Engine
from h5prefetch.daemon.listener import Peer
from h5prefetch.daemon.served_window import ServedWindow
from h5prefetch.errors import UsageError
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.daemon.memory import GpuMemory
from h5prefetch.model.status import DeviceStatus
from h5prefetch.planner.window import Lane
from h5prefetch.storage.backend import Backend
from h5prefetch.wire import protocol


class Devices:
    def __init__(self, config: Config, backend: Backend, engine: Engine) -> None:
        self._config, self._backend, self._engine = config, backend, engine
        self._memories: dict[str, GpuMemory] = {}
        self._closing: set[asyncio.Future[None]] = set()
        self._lock = threading.Lock()

    async def window(
        self, request: protocol.Open, lanes: list[Lane], peer: Peer, remote: bool
    ) -> ServedWindow:
        """Rows of `remote` files always go by way of the host."""
        if request.device is None:
            return ServedWindow(self._engine, request, lanes, peer)
        if not request.planned:
            raise UsageError("only a loader can have its batches delivered to a GPU")
        loop = asyncio.get_running_loop()
        gpu_memory = await loop.run_in_executor(self._engine.pool, self._gpu_memory, request.device)
        if self._closing:  # The loader before this one may still have the room that it needs.
            await asyncio.wait(self._closing, timeout=PATIENCE_SECONDS)
        served = DeviceWindow(self._engine, request, lanes, peer, self._closing)
        await served.start(gpu_memory, None if remote else self._backend.device)
        return served

    def resize(self, config: Config) -> None:
        self._config = config
        if self._memories:
            self._engine.pool.submit(self._resize)

    def status(self) -> list[DeviceStatus]:
        return [gpu_memory.status() for gpu_memory in list(self._memories.values())]

    def _gpu_memory(self, uuid: str) -> GpuMemory:
        gpu = Gpu.by_uuid(uuid)
        with self._lock:
            if uuid not in self._memories:
                self._memories[uuid] = GpuMemory(gpu, self._limit(gpu))
            return self._memories[uuid]

    def _resize(self) -> None:
        with self._lock:
            for gpu_memory in self._memories.values():
                gpu_memory.resize(self._limit(gpu_memory.gpu))

    def _limit(self, gpu: Gpu) -> int:
        return self._config.device_budget(gpu.index, gpu.uuid, gpu.total_memory)
