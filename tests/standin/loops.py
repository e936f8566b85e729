"""What tests of GPU loops share, in the process that is on the card."""

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from daemons import Daemon

import h5prefetch
from standin.running import cleanup

WIDTH = 4096
"""Of int32: rows that are read directly when contiguous, and cached on a card without CuPy."""
GZIP = {"chunks": (4, WIDTH), "compression": "gzip"}
NO_HOLES = """
from h5prefetch.system import memory
def refuse(*_):
    raise OSError("as gVisor does")
memory.HostSegment.free, free = refuse, memory.HostSegment.free
memory.shared_segment_type()
memory.HostSegment.free = free
"""
"""Gives a process the windows that it would have under gVisor."""


def serve(
    folder: Path, host: str = "64MiB", device: str = "64MiB", backend: str = "auto", **options: Any
) -> Daemon:
    """Start the daemon that datasets made from now on use."""
    config = folder / "config.toml"
    config.write_text(f'[cache]\ndevice = "{device}"\n[io]\nbackend = "{backend}"\n')
    daemon = cleanup.enter_context(contextlib.closing(Daemon(host, "--config", config, **options)))
    os.environ["H5PREFETCH_SOCKET"] = daemon.socket
    return daemon


def on_device(data: Any, batch_size: int = 8, **options: Any) -> Any:
    return h5prefetch.Loader(data, batch_size, **{"device": "cuda", "output": "dlpack"} | options)


def ids(batch: Any) -> list[int]:
    """The rows of a batch from an ID file, each of which must be whole."""
    values = batch if isinstance(batch, np.ndarray) else batch.to_host()
    values = values.reshape(len(values), -1)
    assert (values == values[:, :1]).all()
    return values[:, 0].tolist()


def check_epoch(loader: Any, rows: int) -> None:
    """For a loader of an ID file's field and `Index()`."""
    seen = []
    for values, index in loader:
        seen += ids(index)
        assert ids(values) == ids(index)
    assert sorted(seen) == list(range(rows))
