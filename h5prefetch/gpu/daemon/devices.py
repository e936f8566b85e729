"""The GPUs that the daemon delivers to. CUDA is loaded when a client first asks for one."""

import asyncio
import threading

from h5prefetch.daemon.config import Config
from h5prefetch.daemon.engine import Engine
from h5prefetch.daemon.listener import Peer
from h5prefetch.daemon.served_window import Feed
from h5prefetch.errors import UsageError
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.daemon.memory import Card
from h5prefetch.gpu.daemon.window import DeviceFeed
from h5prefetch.model.status import DeviceStatus
from h5prefetch.planner.window import Lane
from h5prefetch.storage.backend import Backend
from h5prefetch.wire import protocol


class Devices:
    def __init__(self, config: Config, backend: Backend, engine: Engine) -> None:
        self._config, self._backend, self._engine = config, backend, engine
        self._cards: dict[str, Card] = {}
        self._lock = threading.Lock()

    async def feed(self, request: protocol.Open, lanes: list[Lane], peer: Peer) -> Feed:
        if request.device is None or not request.planned:
            raise UsageError("only a loader can have its batches delivered to a GPU")
        loop = asyncio.get_running_loop()
        card = await loop.run_in_executor(self._engine.pool, self._card, request.device)
        feed = DeviceFeed(self._engine, request, lanes, peer)
        await feed.start(card, self._backend.device)
        return feed

    def resize(self, config: Config) -> None:
        self._config = config
        if self._cards:
            self._engine.pool.submit(self._resize)

    def status(self) -> list[DeviceStatus]:
        return [card.status() for card in list(self._cards.values())]

    def _card(self, uuid: str) -> Card:
        gpu = Gpu.by_uuid(uuid)
        with self._lock:
            if uuid not in self._cards:
                self._cards[uuid] = Card(gpu, self._limit(gpu))
            return self._cards[uuid]

    def _resize(self) -> None:
        with self._lock:
            for card in self._cards.values():
                card.resize(self._limit(card.gpu))

    def _limit(self, gpu: Gpu) -> int:
        return self._config.device_budget(gpu.index, gpu.uuid, gpu.total_memory)
