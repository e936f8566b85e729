"""The running daemon: its parts put together, its figures, and the end of a private one."""

import asyncio
import gc
import os
import resource
import time
from collections.abc import Callable
from functools import partial

from h5prefetch import __version__
from h5prefetch.daemon import figures
from h5prefetch.daemon.access import Access
from h5prefetch.daemon.claims import Shares
from h5prefetch.daemon.config import Config
from h5prefetch.daemon.devices import Devices
from h5prefetch.daemon.editions import Editions
from h5prefetch.daemon.engine import Engine
from h5prefetch.daemon.job_threads import decoders
from h5prefetch.daemon.lending import DiskCopies
from h5prefetch.daemon.listener import Listener, Peer, watch_process
from h5prefetch.daemon.lookups import Lookups
from h5prefetch.daemon.session import Session
from h5prefetch.hdf5.catalog import Catalog
from h5prefetch.hdf5.pool import WorkerPool
from h5prefetch.model.status import Status
from h5prefetch.planner.events import Resized
from h5prefetch.storage import backend
from h5prefetch.storage.remote.extents import ByteRanges
from h5prefetch.storage.remote.files import RemoteFiles, WithRemote
from h5prefetch.storage.remote.policy import Policy
from h5prefetch.storage.rights import User
from h5prefetch.system import machine
from h5prefetch.transfer.store import Store

_MOST_OPEN_FILES = 8192
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "_CONDOR_SLOT")
_COLLECT_SECONDS = 1.0
"""For the last jobs of a client that has left to end."""


class Server:
    def __init__(
        self,
        config: Config,
        path: str,
        access: Access,
        workers: WorkerPool,
        private_to: int | None,
        stop: Callable[[], None],
    ) -> None:
        """One that is `private_to` a process calls `stop` once all that have used it are gone."""
        self._config, self.path, self._workers, self._stop = config, path, workers, stop
        self._private = private_to is not None
        self._users: dict[int, asyncio.Task[None]] = {}
        """They need no open connection to keep a private daemon, and its cache, between loaders."""
        self._shares = Shares()
        self._began = time.monotonic()
        self._sessions: set[Session] = set()
        self._past = figures.Totals()
        self._collection: asyncio.TimerHandle | None = None
        open_files = min(_MOST_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        self.backend = backend.choose(config.backend, open_files, config.reads)
        self.store = Store(workers, WithRemote(self.backend.host), decoders(config))
        self.engine = Engine(config, self.store, self._private)
        self._extents = ByteRanges(config.host_cache, self.engine.disk_cache.folder)
        self.copies = DiskCopies(self.engine.disk_cache, self.engine.pool)
        self._policy = Policy(self._private, config.roots)
        self.devices = Devices(config, self.backend, self.engine, self._shares)
        self._catalog = Catalog(workers, config.roots)
        self.editions = Editions(self.engine.pool)
        self._listener = Listener(path, access, self._admit)
        self.resize(config)
        if private_to is not None:
            self._stay_for(private_to)

    def resize(self, config: Config) -> None:
        def share(daemons: int) -> None:
            self.engine.handle(Resized(config.host_cache // daemons))
            self._workers.budget = config.host_cache // daemons

        self._shares.drop("memory")
        if config.host_is_default:
            self._shares.take("memory", _memory_pool(), share)
        else:
            share(1)
        self.devices.resize(config)

    def close(self) -> None:
        self._listener.close()
        self._shares.close()
        self.engine.close()

    def leave(self, session: Session) -> None:
        self._sessions.remove(session)
        self.copies.leave(session.peer)
        if session.served:
            self._past += figures.Totals.of(session.served)
        if not self._sessions:
            # An open descriptor would keep a deleted file's space, and its file system mounted.
            self.backend.close()
        if session.used and self._collection is None:
            loop = asyncio.get_running_loop()
            self._collection = loop.call_later(_COLLECT_SECONDS, self._collect)
        if self._private and session.used:
            self._stay_for(session.peer.credentials.pid)
        self._stop_if_unused()

    def status(self, viewer: User | None = None) -> Status:
        """Another user than ours sees no file's name but their own."""
        windows = [(session.peer, session.served) for session in self._sessions if session.served]
        windows.sort(key=lambda pair: pair[0].number)
        totals = sum((figures.Totals.of(served) for _, served in windows), self._past)
        planner, tally = self.engine.planner, self.engine.tally
        clients = [figures.client_status(*pair) for pair in windows]
        for client in clients:
            if viewer and client.uid != viewer.uid:
                client.name = "(another user's)"
        folder = self.engine.disk_cache.folder
        return Status(
            version=__version__,
            pid=os.getpid(),
            socket=figures.shown(self.path),
            private=self._private,
            uptime_seconds=time.monotonic() - self._began,
            backend=self.backend.host.name,
            backend_reason=self.backend.choice if viewer else self.backend.reason,
            threads=self._config.threads,
            host_bytes_used=planner.budget.used,
            host_bytes_limit=planner.budget.asked,
            cache_bytes=planner.cache.bytes,
            window_bytes=planner.budget.window_bytes,
            buffer_bytes=planner.budget.buffer_bytes,
            bytes_delivered=totals.bytes_delivered,
            batches=totals.batches,
            samples=totals.samples,
            hit_rate=totals.hit_rate,
            decodes_per_chunk=totals.decodes_per_chunk(tally.chunks_decoded),
            disk_bytes_used=folder.used if folder else 0,
            disk_bytes_limit=folder.limit if folder else 0,
            disk_folder=figures.shown(folder.path if folder else ""),
            disk_off=self.engine.disk_cache.off,
            devices=self.devices.status(),
            clients=clients,
            **figures.counts(tally, Status),
        )

    def _stay_for(self, pid: int) -> None:
        if pid and pid not in self._users:
            self._users[pid] = watch_process(pid, partial(self._outlive, pid))

    def _outlive(self, pid: int) -> None:
        del self._users[pid]
        self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        if self._private and not self._users and not self._sessions:
            self._stop()

    def _collect(self) -> None:
        """Errors and lanes end up in cycles, and an idle process never collects by itself."""
        self._collection = None
        if not self.engine.planner.budget.windows:
            gc.collect()

    def _admit(self, peer: Peer) -> Session:
        pass_bytes = self.engine.planner.machine.pass_bytes
        named = bool((folder := self.engine.disk_cache.folder) and folder.named)
        catalog = self._catalog.serving(peer.credentials.pid, peer.credentials.guest)
        lookups = Lookups(catalog, pass_bytes, named)
        session = Session(self, peer, RemoteFiles(self._extents, self._policy), lookups)
        self._sessions.add(session)
        return session


def _memory_pool() -> str:
    """Names the memory that the default is a share of. A batch job with a limit has its own."""
    limit = machine.memory_limit()
    limited = limit < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return f"memory {limit} {[os.environ.get(name) for name in _JOB_IDS if limited]}"
