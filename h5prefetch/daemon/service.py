"""The daemon's life: claiming its socket, signals, systemd, and going away when it should."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from h5prefetch.daemon.access import Access
from h5prefetch.daemon.config import Config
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
_RESIZED = ("host_cache", "host_is_default", "device_cache")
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
        from h5prefetch.daemon.server import Server

        server = Server(config, path, access, workers, private_to, stop.set)
        stack.callback(server.close)
        if config.metrics:
            stack.callback(_serve_metrics(config.metrics, server))
        if private_to is not None:
            sweep_private_sockets(os.path.dirname(path))
        gc.freeze()
        _announce(server)
        async with asyncio.TaskGroup() as group:
            reloads = _reload_on(hangup, server, config, load_config)
            tasks = [group.create_task(each) for each in (keep_alive(), reloads)]
            await stop.wait()
            for task in tasks:
                task.cancel()
        notify("STOPPING=1")
    if stop.error:
        raise DaemonError(f"stopped by an internal error, please report it: {stop.error!r}")


def notify(*lines: str) -> None:
    """Tell systemd, as sd_notify(3) describes. Outside a unit it does nothing."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        message = "\n".join(" ".join(line.splitlines()) for line in lines)
        address = "\0" + address[1:] if address.startswith("@") else address
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, address)
        except OSError as error:
            log.warning("cannot send %s to systemd: %s", lines[0], error)


async def keep_alive() -> None:
    """Reset systemd's watchdog until cancelled, on the event loop so as to prove it alive."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    # The variables may be inherited from the process that systemd really watches.
    watched = os.environ.get("WATCHDOG_PID") in (None, "", str(os.getpid()))
    seconds = int(microseconds) / 1e6 if watched and microseconds.isdecimal() else 0.0
    while seconds and "NOTIFY_SOCKET" in os.environ:
        notify("WATCHDOG=1")
        await asyncio.sleep(seconds / 2)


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


def _announce(server: "Server") -> None:
    budget = format_size(server.engine.planner.budget.asked)
    message = f"serving on {server.path} with {budget} of host memory"
    log.info("%s; reading with %s", message, server.backend.reason)
    notify("READY=1", f"STATUS={message}")


async def _reload_on(
    hangup: asyncio.Event, server: "Server", running: Config, load_config: LoadConfig
) -> None:
    while await hangup.wait():
        hangup.clear()
        notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            config = await load_config()
        except Error as error:
            log.error("keeping the present settings: %s", error)
        else:
            server.resize(config)
            for name in config.__struct_fields__:
                if name not in _RESIZED and getattr(config, name) != getattr(running, name):
                    log.warning("the new value of %s takes effect at the next restart", name)
        _announce(server)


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
