"""`h5prefetchd`: the daemon's command.

A client waits for this process to start, so each import is put off until it is needed.
"""

import argparse
import asyncio
import contextlib
import functools
import logging
import os
import sys
import threading
from collections.abc import Sequence

from h5prefetch.daemon import config
from h5prefetch.errors import ConfigError, Error

_EXIT_SECONDS = 2.0


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.cores:  # Before any thread starts, or the cores are counted.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, args.cores)
    # Otherwise importing NumPy starts a spinning thread on every core, for algebra never done.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        _run(args)
    except Error as error:
        priority = "<3>" if _to_journal() else ""
        print(f"{priority}h5prefetchd: {error}", file=sys.stderr)
        # The client that started a private daemon raises the same kind of error.
        sys.exit(os.EX_CONFIG if args.private and isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _run(args: argparse.Namespace) -> None:
    load_config = functools.partial(
        config.load,
        args.config,
        args.socket,
        args.host_cache,
        args.device_cache,
        args.disk_cache,
        args.cache_dir,
    )
    if args.version:
        from importlib.metadata import version

        print("h5prefetchd", version("h5prefetch"))
    elif args.check:
        print(config.describe(asyncio.run(load_config())))
    else:
        if args.private is not None:
            # The client may be a systemd service itself, and its daemon must not speak for it.
            os.environ.pop("NOTIFY_SOCKET", None)
        _log_to_stderr()
        from h5prefetch.daemon.service import serve

        try:
            asyncio.run(serve(load_config, *(args.private or ())))
        except BaseException:
            _limit_exit(1)
            raise
        _limit_exit(0)


def _limit_exit(status: int) -> None:
    """Python waits for its threads at exit, and one may be in a read that never ends."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="h5prefetchd",
        description="Serve shuffled batches from HDF5 files to the training jobs on this machine.",
        epilog="A flag beats its variable, which beats the file. SIGHUP reads the file again.",
    )
    add = parser.add_argument
    add("--config", metavar="FILE", help="a TOML settings file (H5PREFETCH_CONFIG)")
    add("--socket", metavar="PATH", help="where to listen (H5PREFETCH_SOCKET)")
    add(
        "--host-cache",
        metavar="SIZE",
        help="host memory to use, as 8GiB or the default, 25%% (H5PREFETCH_HOST_CACHE)",
    )
    add(
        "--device-cache",
        metavar="SIZE",
        help="memory to use on each GPU, as 2GiB, 0=4GiB,1=1GiB or the default, 10%% "
        "(H5PREFETCH_DEVICE_CACHE)",
    )
    add(
        "--disk-cache",
        metavar="SIZE",
        help="disk space for decoded data, as 200GiB, 30%% of the free space, 0 for none, or the "
        "default, auto (H5PREFETCH_DISK_CACHE)",
    )
    add(
        "--cache-dir",
        metavar="FOLDER",
        help="a folder in which the disk cache outlives the daemon (H5PREFETCH_CACHE_DIR)",
    )
    add("--check", action="store_true", help="print the resolved settings and exit")
    add("--version", action="store_true", help="print the version and exit")
    add("--private", metavar=("PID", "LOCK"), nargs=2, type=int, help=argparse.SUPPRESS)
    add("--cores", nargs="+", type=int, help=argparse.SUPPRESS)
    return parser


class JournalFormatter(logging.Formatter):
    """Starts every line with its syslog priority. The journal adds the time and the name."""

    def format(self, record: logging.LogRecord) -> str:
        priorities = ((logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6))
        priority = next((number for level, number in priorities if record.levelno >= level), 7)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def _log_to_stderr() -> None:
    plain = logging.Formatter("%(asctime)s h5prefetchd %(levelname)s %(message)s", "%F %T")
    handler = logging.StreamHandler()
    handler.setFormatter(JournalFormatter() if _to_journal() else plain)
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def _to_journal() -> bool:
    # A desktop session hands the variable down to terminals, so it must name our own stderr.
    try:
        stream = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


if __name__ == "__main__":
    main()
