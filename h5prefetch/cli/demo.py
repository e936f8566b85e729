"""`h5prefetch demo`: a small file of compressed images, read with h5py and with h5prefetch."""

import argparse
import os
import tempfile
from typing import Any

_IMAGES, _SIDE = 2000, 64


def add_parser(subparsers: Any) -> None:
    summary = "make a small gzip image file, and shuffle it with h5py and with h5prefetch"
    subparsers.add_parser("demo", help=summary, description=summary).set_defaults(run=run)


def run(_: argparse.Namespace) -> None:
    import h5py
    import numpy as np

    from h5prefetch.cli.race import race

    rng = np.random.default_rng(0)
    colours = rng.integers(0, 248, (_IMAGES, 8, 8, 3), np.uint8)
    images = colours.repeat(_SIDE // 8, axis=1).repeat(_SIDE // 8, axis=2)
    images += rng.integers(0, 8, images.shape, np.uint8)
    with tempfile.TemporaryDirectory(prefix="h5prefetch-demo-") as folder:
        file = os.path.join(folder, "images.h5")
        with h5py.File(file, "w") as handle:
            chunks = handle.create_dataset("images", data=images, compression="gzip").chunks
        print(
            f'{_IMAGES:,} images of {_SIDE}x{_SIDE}x3, saved with compression="gzip" in the '
            f"chunks that h5py picks, {chunks}.\nReading them in shuffled order:",
            flush=True,
        )
        print("\n".join(race(file, "images", axis=0, batch_size=64, seconds=3).lines()))
