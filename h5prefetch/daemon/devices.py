"""The GPUs that the daemon delivers to."""

from h5prefetch import protocol
from h5prefetch.config import Config
from h5prefetch.daemon.engine import Engine
from h5prefetch.daemon.feed import Feed
from h5prefetch.daemon.listener import Peer
from h5prefetch.errors import DeviceError
from h5prefetch.hdf5.backend import Backend
from h5prefetch.planning.window import Lane
from h5prefetch.status import DeviceStatus


class Devices:
    def __init__(self, config: Config, backend: Backend, engine: Engine) -> None:
        self._config, self._backend, self._engine = config, backend, engine

    async def feed(self, request: protocol.Open, lanes: list[Lane], peer: Peer) -> Feed:
        raise DeviceError("this daemon cannot deliver to a GPU")

    def resize(self, config: Config) -> None:
        self._config = config

    def status(self) -> list[DeviceStatus]:
        return []
