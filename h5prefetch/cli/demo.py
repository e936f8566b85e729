"""`h5prefetch demo`: compressed images many times the memory, read with h5py and h5prefetch."""

import argparse
import contextlib
import os
import tempfile
from typing import Any

_IMAGES, _SIDE = 4000, 64
_RATIO = 16
"""Of the data to the memory that the daemon gets."""


def add_parser(subparsers: Any) -> None:
    summary = "shuffle gzip images, many times the memory given, with h5py and with h5prefetch"
    subparsers.add_parser("demo", help=summary, description=summary).set_defaults(run=run)


def run(_: argparse.Namespace) -> None:
    import h5py
    import numpy as np

    from h5prefetch.cli.race import race
    from h5prefetch.model.sizes import format_size

    rng = np.random.default_rng(0)
    colours = rng.integers(0, 248, (_IMAGES, 8, 8, 3), np.uint8)
    images = colours.repeat(_SIDE // 8, axis=1).repeat(_SIDE // 8, axis=2)
    images += rng.integers(0, 8, images.shape, np.uint8)
    memory = images.nbytes // _RATIO
    with tempfile.TemporaryDirectory(prefix="h5prefetch-demo-") as folder:
        file = os.path.join(folder, "images.h5")
        with h5py.File(file, "w") as handle:
            chunks = handle.create_dataset("images", data=images, compression="gzip").chunks
        print(
            f'{_IMAGES:,} images of {_SIDE}x{_SIDE}x3, saved with compression="gzip" in the '
            f"chunks that h5py picks, {chunks}.\nThey take {format_size(images.nbytes)}, which is "
            f"{_RATIO} times the {format_size(memory)} of memory that h5prefetch gets.\n"
            "Reading them in shuffled order:",
            flush=True,
        )
        socket = _own_daemon(memory, disk=2 * images.nbytes)
        result = race(file, "images", axis=0, batch_size=32, seconds=3, socket=socket)
    count = np.prod(-(-np.array(images.shape) // chunks))
    print(
        *result.lines(),
        f"Decodes of each chunk: {result.stats['chunks_decoded'] / count:.1f}. "
        f"{format_size(result.stats['disk_bytes_read'])} came back from the disk cache.",
        sep="\n",
    )


def _own_daemon(memory: int, disk: int) -> str:
    """The socket of a private daemon, whatever service or settings the user has."""
    from h5prefetch.client.endpoint import Endpoint

    for name in [name for name in os.environ if name.startswith("H5PREFETCH_")]:
        del os.environ[name]
    os.environ.update(H5PREFETCH_HOST_CACHE=str(memory), H5PREFETCH_DISK_CACHE=str(disk))
    with contextlib.closing(Endpoint(None).connect()) as connection:
        return connection.path
