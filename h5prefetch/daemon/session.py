"""One connection: it routes a client's requests, and never lets one block the event loop."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

import aiofiles.ospath

from h5prefetch.daemon import figures, lending, lookups
from h5prefetch.daemon.devices import Devices
from h5prefetch.daemon.editions import Edition, Editions
from h5prefetch.daemon.engine import Engine
from h5prefetch.daemon.lending import CopyFile, DiskCopies
from h5prefetch.daemon.listener import Peer
from h5prefetch.daemon.lookups import Lookups
from h5prefetch.daemon.served_window import ServedWindow
from h5prefetch.errors import DaemonError, Error, Failure, TouchedError, UsageError
from h5prefetch.model.layout import Stamp
from h5prefetch.model.status import Status
from h5prefetch.planner.window import Slot
from h5prefetch.storage.remote.current import working_with
from h5prefetch.storage.remote.files import RemoteFiles
from h5prefetch.storage.rights import User
from h5prefetch.transfer.store import Store
from h5prefetch.wire import protocol

log = logging.getLogger(__name__)

T = TypeVar("T")
_verify = aiofiles.ospath.wrap(lookups.verify)  # type: ignore[attr-defined]
_PROGRESS_SECONDS = 0.2
_LAST_SLOT = 1 << 56
_CHECKING_THREADS, _FILES_A_THREAD = 16, 2048


class Services(Protocol):
    """What a session uses of the daemon."""

    engine: Engine
    editions: Editions
    devices: Devices
    copies: DiskCopies
    store: Store

    def status(self, viewer: User | None) -> Status: ...

    def leave(self, session: "Session") -> None: ...


class Session:
    def __init__(self, server: Services, peer: Peer, remote: RemoteFiles, lookups: Lookups) -> None:
        self.peer, self._remote, self._lookups = peer, remote, lookups
        self._guest = peer.credentials.guest
        self.served: ServedWindow | None = None
        self.used = False
        """Whether it has asked about files."""
        self._server = server
        self._attached = self._between_epochs = False
        self._edition: Edition | None = None
        self._task: asyncio.Task[None] | None = None

    def receive(self, data: bytes) -> None:
        try:
            self._dispatch(protocol.decode_request(data))
        except Error as error:
            self._fail(error)

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self.served:
            self.served.close()
        if not (self.served and self.served.remote):
            self._server.engine.release(self._remote)
        if self._edition:
            resumable = self.peer.hung_up and not self._between_epochs
            self._server.editions.close(self._edition, resumable)
        self._server.leave(self)

    def _dispatch(self, request: protocol.Request) -> None:
        server, send = self._server, self.peer.send
        match request:
            case protocol.Attach(version):
                if version != protocol.VERSION:
                    raise DaemonError(protocol.version_mismatch(version, protocol.VERSION))
                self._attached = True
                send(protocol.Done())
            case _ if not self._attached:
                raise UsageError("the first message must be Attach")
            case protocol.Step():
                served = self._open_window()
                slots = served.parse(request)
                if served.window.planned or not slots:
                    served.step(request, slots)
                else:
                    self._begin(self._read_by_index(served, request, slots))
            case protocol.Restart(number):
                if number > _LAST_SLOT:
                    raise UsageError(f"slots are numbered up to {_LAST_SLOT}; open a new window")
                self._open_window().restart(number)
            case protocol.BorrowDisk(known):
                send(lending.lend_disk(self._open_window().window, self.peer, known))
            case protocol.CopyStretches():
                self._begin(self._copy(server.copies.join(self.peer), request))
            case protocol.GetStatus():
                send(protocol.Report(server.status(self._guest)))
            case protocol.GetStats(busy_seconds, wait_seconds):
                self._open_window().count_time(busy_seconds, wait_seconds)
                send(protocol.Stats(figures.client_status(self.peer, self._open_window())))
            case protocol.Verify():
                self._begin(self._verify(self._open_window()))
            case protocol.Describe(lookup):
                self._begin(self._answer(self._lookups.describe, lookup, self._reporter()))
            case protocol.GetAttributes(lookup, name):
                self._begin(self._answer(self._lookups.attributes, lookup, name))
            case protocol.Open():
                self._begin(self._open(request))

    def _open_window(self) -> ServedWindow:
        if self.served is None:
            raise UsageError("this connection has no window; send Open first")
        return self.served

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        if self._task and not self._task.done():
            work.close()
            raise UsageError("wait for the answer to one request before sending the next")
        self.used = True
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, Error):
                log.error("a request failed", exc_info=error)
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, TouchedError):
            self.peer.hang_up()
        else:
            self.peer.send(protocol.Failed(Failure.of(error)))

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        # The engine's pool has a thread for every client, so a slow scan holds up no other.
        def work() -> T:
            with working_with(self._remote):
                return function(*args)

        return await asyncio.get_running_loop().run_in_executor(self._server.engine.pool, work)

    async def _answer(self, function: Callable[..., protocol.Reply], *args: Any) -> None:
        self.peer.send(await self._in_thread(function, *args))

    async def _copy(self, file: CopyFile, request: protocol.CopyStretches) -> None:
        copied = await self._in_thread(file.answer, request, self._lookups.open_file)
        if copied.shifts and not request.known:
            file.lend(self.peer)
        self.peer.send(copied)

    async def _check_files(self, stamps: list[Stamp]) -> None:
        """On several threads, since on a network each file takes a round trip."""
        threads = min(_CHECKING_THREADS, 1 + len(stamps) // _FILES_A_THREAD)
        pool = self._server.engine.pool
        await asyncio.gather(
            *(_verify(stamps[n::threads], self._guest, executor=pool) for n in range(threads))
        )
        if self._remote.in_use:
            await self._in_thread(self._remote.verify, stamps)

    async def _verify(self, served: ServedWindow) -> None:
        self._between_epochs = True
        await self._check_files(served.stamps)
        self._between_epochs = False
        served.begin_epoch()
        self.peer.send(protocol.Done())

    async def _read_by_index(
        self, served: ServedWindow, step: protocol.Step, slots: list[Slot]
    ) -> None:
        """The cache would go on answering for a file that has changed."""
        await self._check_files(list(served.stamps_of(slots)))
        served.step(step, slots)

    async def _open(self, request: protocol.Open) -> None:
        if self.served is not None:
            raise UsageError("this connection has a window already")
        server = self._server
        lanes = await self._in_thread(self._lookups.lanes, request, self._reporter())
        watched = await self._in_thread(self._lookups.attribute_files, request)
        layouts = [part.layout for lane in lanes for part in lane.table.parts]
        if self._edition:  # Of a request that failed.
            server.editions.close(self._edition, resumable=False)
        if request.planned:
            stamps = [stamp for layout in layouts for stamp in (layout.file, *layout.depends)]
            self._edition = await server.editions.open(stamps + watched, request.resumes)
        self._remote.expect(layouts, server.store.ranges)
        served = await server.devices.window(request, lanes, self.peer, self._remote.in_use)
        served.remote = self._remote if self._remote.in_use else None
        served.watch(watched)
        served.open()
        self.served = served
        await server.engine.await_disks(served.window)
        fd = served.segment.export()
        try:
            self.peer.send_descriptor(fd)
        finally:
            os.close(fd)
        self.peer.send(
            protocol.Opened(served.segment.size, self._edition.name if self._edition else b"")
        )

    def _reporter(self) -> lookups.Progress:
        loop = asyncio.get_running_loop()
        last = loop.time()

        def report(done: int, total: int) -> None:
            nonlocal last
            if loop.time() - last >= _PROGRESS_SECONDS:
                last = loop.time()
                loop.call_soon_threadsafe(self.peer.send, protocol.Progress(done, total))

        return report
