"""What the daemon tells systemd, as sd_notify(3) describes. Outside a unit it does nothing."""

import asyncio
import logging
import os
import socket
import time

log = logging.getLogger(__name__)


class Notifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_seconds = _watchdog_seconds()

    def ready(self, status: str) -> None:
        """Say that clients are served: after the start, and again after each reload."""
        self._send("READY=1", "STATUS=" + " ".join(status.splitlines()))

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    async def keep_alive(self) -> None:
        """Reset the watchdog until cancelled, on the event loop so as to prove that loop alive."""
        while self._address and self._watchdog_seconds:
            self._send("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / 2)

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        message = "\n".join(lines).encode(errors="backslashreplace")
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message, socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            log.warning("cannot send %s to systemd: %s", lines[0], error)


def _watchdog_seconds() -> float:
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    # The variables may be inherited from the process that systemd really watches.
    watched = os.environ.get("WATCHDOG_PID") in (None, "", str(os.getpid()))
    return int(microseconds) / 1e6 if watched and microseconds.isdecimal() else 0.0
