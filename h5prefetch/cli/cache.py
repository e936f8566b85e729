"""`h5prefetch cache` and `h5prefetch warm`: a named folder of the disk cache."""

import argparse
import asyncio
import os
import time
from typing import TYPE_CHECKING, Any

from h5prefetch.cli import storage_options
from h5prefetch.cli.table import printable, render
from h5prefetch.errors import ConfigError
from h5prefetch.model.sizes import format_size

if TYPE_CHECKING:
    from h5prefetch.daemon.config import Config


def add_parser(subparsers: Any) -> None:
    summary = "list or clear a folder of the disk cache"
    cache = subparsers.add_parser("cache", help=summary, description=summary)
    cache.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    cache.set_defaults(run=run_cache, disk_cache=None)

    summary = "decode a dataset into a folder of the disk cache, ahead of a job"
    warm = subparsers.add_parser("warm", help=summary, description=summary)
    add = warm.add_argument
    add("files", nargs="+", metavar="FILES", help="paths or globs, as the job gives them")
    add("path", metavar="DATASET", help="as the job's field has it")
    add("--axis", type=int, nargs="+", default=[0], help="the field's sample axes (default: 0)")
    add("--dtype", help="the field's type, if it casts")
    add("--disk-cache", metavar="SIZE", help="the folder's limit (H5PREFETCH_DISK_CACHE)")
    storage_options.add_to(warm)
    warm.set_defaults(run=run_warm)

    for parser in (cache, warm):
        parser.add_argument("--cache-dir", metavar="FOLDER", help="(H5PREFETCH_CACHE_DIR)")
        parser.add_argument("--config", metavar="FILE", help="the daemon's (H5PREFETCH_CONFIG)")


def run_cache(args: argparse.Namespace) -> None:
    from h5prefetch.storage.cache_entry import survey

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
        rows = [
            (
                label.about if (label := kept.label) else "(unfinished, or of another release)",
                format_size(kept.stored),
                str(len(kept.segments)),
                "now"
                if kept.reserved
                else time.strftime("%Y-%m-%d %H:%M", time.localtime(kept.last_used)),
            )
            for kept in reversed(entries)
        ]
        print(render(("data", "size", "segments", "last used"), rows))


def run_warm(args: argparse.Namespace) -> None:
    from h5prefetch.cli.warming import warm
    from h5prefetch.dataset.fields import Field

    field = Field(args.path, axis=tuple(args.axis), dtype=args.dtype)
    options = dict(args.storage_options) or None
    print(printable(warm(_settings(args), args.config, args.files, field, options)))


def _settings(args: argparse.Namespace) -> "Config":
    from h5prefetch.daemon import config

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
