"""`h5prefetch cache` and `h5prefetch warm`: a named folder of the disk cache."""

import argparse
import asyncio
import os
import time

from h5prefetch.cli.table import printable, render
from h5prefetch.daemon import config
from h5prefetch.errors import ConfigError
from h5prefetch.model.sizes import format_size
from h5prefetch.storage.cache_entry import Kept, survey


def run_cache(args: argparse.Namespace) -> None:
    folder = _settings(args).cache_dir or ""
    entries = survey(folder)
    if args.action == "clear":
        removed = [kept for kept in entries if not kept.reserved and kept.remove()]
        print(f"Freed {format_size(sum(kept.stored for kept in removed))}.")
        if left := len(entries) - len(removed):
            print(f"{left} of the entries stay, since they are in use or cannot be removed.")
    elif not entries:
        print(f"Nothing is cached in {printable(folder)}.")
    else:
        print(render(("data", "size", "segments", "last used"), [*map(_row, reversed(entries))]))


def _row(kept: Kept) -> tuple[str, ...]:
    about = label.about if (label := kept.label) else "(unfinished, or of another release)"
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(kept.last_used))
    return (
        about,
        format_size(kept.stored),
        str(len(kept.segments)),
        "now" if kept.reserved else used,
    )


def run_warm(args: argparse.Namespace) -> None:
    from h5prefetch.cli.warming import warm
    from h5prefetch.dataset.fields import Field

    field = Field(args.path, axis=tuple(args.axis), dtype=args.dtype)
    options = dict(args.storage_options) or None
    print(printable(warm(_settings(args), args.config, args.files, field, options)))


def _settings(args: argparse.Namespace) -> config.Config:
    loading = config.load(args.config, disk_cache=args.disk_cache, cache_dir=args.cache_dir)
    settings = asyncio.run(loading)
    if settings.cache_dir is None:
        raise ConfigError(
            "no folder is named, and without one the disk cache goes with its daemon; give "
            "--cache-dir, H5PREFETCH_CACHE_DIR, or a --config that has [cache] directory"
        )
    if os.path.exists(settings.cache_dir) and not os.access(settings.cache_dir, os.R_OK | os.X_OK):
        raise ConfigError(
            f"{settings.cache_dir} is no folder of yours; run this as its daemon's user"
        )
    return settings
