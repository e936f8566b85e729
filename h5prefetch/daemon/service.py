"""The daemon's life: claiming its socket, signals, systemd, and going away when it should."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from h5prefetch.daemon.access import Access
from h5prefetch.daemon.config import Config
from h5prefetch.daemon.notify import Notifier
from h5prefetch.daemon.socket_lock import SocketLock, sweep_private_sockets
from h5prefetch.errors import DaemonError, Error
from h5prefetch.hdf5.pool import WorkerPool
from h5prefetch.model.sizes import format_size
from h5prefetch.model.status import Status
from h5prefetch.storage.remote.policy import drop_own_credentials
from h5prefetch.wire import addresses

if TYPE_CHECKING:
    from h5prefetch.daemon.server import Server

log = logging.getLogger(__name__)

LoadConfig = Callable[[], Awaitable[Config]]
_MOST_WORKERS = 16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


async def serve(
    load_config: LoadConfig, private_to: int | None = None, lock: int | None = None
) -> None:
    """Run until told to stop. A daemon that is `private_to` a process stops after its clients."""
    stop, hangup = _stop_signal(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    config = await load_config()
    if private_to is not None:
        config = msgspec.structs.replace(config, allow_groups=(), metrics=None)
    path = addresses.checked(config.socket or addresses.user_socket())
    access = Access(config.allow_groups)
    _tune_process()
    drop_own_credentials()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(SocketLock(path, access.shared, lock).release)
        workers = WorkerPool(min(config.threads, _MOST_WORKERS))
        stack.callback(workers.close)
        # The worker imports h5py while this process imports NumPy and the rest.
        workers.prestart(1 if private_to is not None else 2)
        from h5prefetch.daemon.lifetime import Lifetime
        from h5prefetch.daemon.server import Server

        lifetime = Lifetime(private_to, stop.set)
        server = Server(config, path, access, workers, lifetime)
        stack.callback(server.close)
        if config.metrics:
            stack.callback(_serve_metrics(config.metrics, server))
        if private_to is not None:
            sweep_private_sockets(os.path.dirname(path))
        gc.freeze()
        await _run(server, config, load_config, path, stop, hangup)


class _Stop(asyncio.Event):
    error: BaseException | None = None


def _stop_signal() -> _Stop:
    loop, stop = asyncio.get_running_loop(), _Stop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)

    def crash(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # With its books in doubt the daemon could hang its clients. They can outlive its death.
        log.critical("%s", context["message"], exc_info=context.get("exception"))
        stop.error = context.get("exception") or RuntimeError(context["message"])
        stop.set()

    loop.set_exception_handler(crash)
    return stop


async def _run(
    server: "Server",
    config: Config,
    load_config: LoadConfig,
    path: str,
    stop: _Stop,
    hangup: asyncio.Event,
) -> None:
    notifier = Notifier()

    def announce() -> None:
        budget = server.engine.planner.budget.asked
        message = f"serving on {path} with {format_size(budget)} of host memory"
        log.info("%s; reading with %s", message, server.backend.reason)
        notifier.ready(message)

    async def reload_on_hangup() -> None:
        while await hangup.wait():
            hangup.clear()
            notifier.reloading()
            await _reload(server, config, load_config)
            announce()

    announce()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in (notifier.keep_alive(), reload_on_hangup())]
        await stop.wait()
        for task in tasks:
            task.cancel()
    notifier.stopping()
    if stop.error:
        raise DaemonError(f"stopped by an internal error, please report it: {stop.error!r}")


async def _reload(server: "Server", running: Config, load_config: LoadConfig) -> None:
    try:
        config = await load_config()
    except Error as error:
        log.error("keeping the present settings: %s", error)
        return
    server.resize(config)
    for name in config.__struct_fields__:
        changed = getattr(config, name) != getattr(running, name)
        if changed and name not in ("host_cache", "host_is_default", "device_cache"):
            log.warning("the new value of %s takes effect at the next restart", name)


def _serve_metrics(address: tuple[str, int], server: "Server") -> Callable[[], None]:
    from h5prefetch.daemon import metrics

    loop = asyncio.get_running_loop()

    async def status() -> Status:
        return server.status()

    return metrics.start(
        address, lambda: asyncio.run_coroutine_threadsafe(status(), loop).result(10)
    )


def _tune_process() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    # Decoding buffers come from malloc. They should be reused without page faults, and not pile up
    # in a heap for each thread.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        mallopt(_M_ARENA_MAX, 1)
