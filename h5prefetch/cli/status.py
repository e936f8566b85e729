"""`h5prefetch status`: what a running daemon holds and does, and who waits for whom."""

import argparse
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from h5prefetch.cli.table import printable, render
from h5prefetch.client.endpoint import fetch_status
from h5prefetch.errors import DaemonError
from h5prefetch.model.sizes import format_size
from h5prefetch.model.status import ClientStatus, DeviceStatus, Status

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_NARROWEST = 40
_INDENT = " " * 8
_WAITS = {"waiting": "client waits", "training": "daemon waits", "idle": "idle"}


def run(args: argparse.Namespace) -> None:
    status = fetch_status(args.socket)
    _show(args, _text(args, status, None))
    while args.watch:
        time.sleep(_WATCH_SECONDS)
        try:
            previous, status = status, fetch_status(args.socket)
        except DaemonError as error:
            # A restart is just what someone may be watching for.
            print(error, file=sys.stderr)
        else:
            _show(args, _text(args, status, previous))


def report(status: Status, previous: Status | None = None, width: int = 80) -> str:
    """The status for a terminal. Rates run from `previous`, or else from the start."""
    if previous and (
        previous.pid != status.pid or previous.uptime_seconds >= status.uptime_seconds
    ):
        previous = None
    blocks = [_summary(status, previous, width)]
    if status.devices:
        blocks.append(_devices(status.devices))
    blocks.append(_clients(status, previous, width) if status.clients else "No clients.")
    return "\n\n".join(blocks)


def _text(args: argparse.Namespace, status: Status, previous: Status | None) -> str:
    if args.json:
        # One line for each snapshot under --watch, so that a pipe can take them as they come.
        return msgspec.json.format(
            msgspec.json.encode(status), indent=0 if args.watch else 2
        ).decode()
    return report(status, previous, shutil.get_terminal_size((100, 24)).columns)


def _show(args: argparse.Namespace, text: str) -> None:
    if args.watch and not args.json:
        text = _CLEAR_SCREEN + text if sys.stdout.isatty() else text + "\n"
    print(text, flush=True)


def _summary(status: Status, previous: Status | None, width: int) -> str:
    kind = "a job's private daemon" if status.private else "a service"
    lines = {
        "Daemon": f"{status.version}, {kind}, pid {status.pid}, "
        f"up {_duration(status.uptime_seconds)}",
        "Socket": status.socket,
        "Reader": f"{status.backend}, {status.threads} decoding threads"
        + (f" ({status.backend_reason})" if status.backend_reason else ""),
        "Memory": f"{_usage(status.host_bytes_used, status.host_bytes_limit)}: "
        f"cache {format_size(status.cache_bytes)}, windows {format_size(status.window_bytes)}, "
        f"buffers {format_size(status.buffer_bytes)}",
        "Disk": f"off: {status.disk_off}"
        if status.disk_off
        else f"{_usage(status.disk_bytes_used, status.disk_bytes_limit)} in {status.disk_folder}, "
        f"{format_size(status.disk_bytes_written)} decoded here, "
        f"{format_size(status.disk_bytes_read)} read back "
        f"({format_size(status.disk_bytes_from_others)} of it decoded by others)",
        "Cache": f"{status.hit_rate:.0%} hits, {status.decodes_per_chunk:.1f} decodes a chunk, "
        f"{status.chunks_decoded:,} chunks decoded",
        "Total": f"{status.samples:,} samples in {status.batches:,} batches, "
        f"{format_size(status.bytes_read)} read",
        "Now" if previous else "Mean": _throughput(status, previous),
    }
    return "\n".join(
        textwrap.fill(
            printable(text),
            max(width, _NARROWEST),
            initial_indent=f"{label:8}",
            subsequent_indent=_INDENT,
        )
        for label, text in lines.items()
    )


def _throughput(status: Status, previous: Status | None) -> str:
    seconds = status.uptime_seconds - (previous.uptime_seconds if previous else 0)

    def rate(name: str) -> float:
        gain = getattr(status, name) - (getattr(previous, name) if previous else 0)
        return gain / seconds if seconds > 0 else 0.0

    return (
        f"{_count(rate('samples'))} samples/s, {format_size(rate('bytes_delivered'))}/s delivered, "
        f"{format_size(rate('bytes_read'))}/s read"
    )


def _devices(devices: Sequence[DeviceStatus]) -> str:
    rows = [
        (
            f"{device.name} ({device.uuid[:12]})",
            _usage(device.bytes_used, device.bytes_limit),
            format_size(device.cache_bytes),
        )
        for device in devices
    ]
    return render(("GPU", "MEMORY", "CACHE"), rows)


def _clients(status: Status, previous: Status | None, width: int) -> str:
    earlier = {client.id: client for client in previous.clients} if previous else {}
    seconds = status.uptime_seconds - previous.uptime_seconds if previous else 0.0
    rows = [_cells(client, earlier.get(client.id), seconds) for client in status.clients]
    header, *figures = render(list(rows[0]), [list(row.values()) for row in rows]).splitlines()
    lines = [header]
    for line, client in zip(figures, status.clients, strict=True):
        source = f"{printable(client.name)} -> {client.device}"
        lines += [line, _INDENT + _tail(source, max(width, _NARROWEST) - len(_INDENT))]
        if client.bottleneck != "trainer":
            indents: dict[str, Any] = {"initial_indent": _INDENT, "subsequent_indent": _INDENT}
            lines += textwrap.wrap(printable(client.remedy), max(width, _NARROWEST), **indents)
    return "\n".join(lines)


def _cells(client: ClientStatus, earlier: ClientStatus | None, interval: float) -> dict[str, str]:
    samples, waited, seconds = client.samples, client.wait_seconds, client.seconds
    if earlier:
        samples, waited, seconds = (
            samples - earlier.samples,
            waited - earlier.wait_seconds,
            interval,
        )
    return {
        "PID": str(client.pid),
        "STATE": _WAITS[client.state],
        "BOTTLENECK": client.bottleneck,
        "SAMPLES/S": _count(samples / seconds) if seconds > 0 else "-",
        "WAITED": f"{min(waited / seconds, 1):.0%}" if seconds > 0 else "-",
        "HITS": f"{client.hit_rate:.0%}",
        "DECODES": f"{client.decodes_per_chunk:.1f}",
        "WINDOW": format_size(client.window_bytes),
    }


def _usage(used: int, limit: int) -> str:
    return f"{format_size(used)} of {format_size(limit)}"


def _count(rate: float) -> str:
    if rate >= 1e6:
        return f"{rate / 1e6:,.1f}M"
    return f"{rate:,.0f}" if rate >= 100 or not rate else f"{rate:.1f}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}h {minutes}m" if hours else f"{minutes}m {seconds}s"


def _tail(name: str, longest: int) -> str:
    """The end of a name, since that is where files and datasets differ."""
    return name if len(name) <= longest else "..." + name[3 - longest :]
