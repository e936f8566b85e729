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
    from h5prefetch.storage import cache_folder

    folder = _settings(args).cache_dir or ""
    files = cache_folder.listing(folder)
    if args.action == "clear":
        removed = [kept for kept in files if cache_folder.remove(kept.path)]
        print(f"Freed {format_size(sum(kept.written_bytes for kept in removed))}.")
        if left := len(files) - len(removed):
            print(f"{left} of the files stay, since they are in use or cannot be removed.")
    elif not files:
        print(f"Nothing is cached in {printable(folder)}.")
    else:
        rows = [
            (
                kept.label.about if kept.label else "(damaged, or of another release)",
                format_size(kept.written_bytes),
                format_size(kept.file_bytes),
                time.strftime("%Y-%m-%d %H:%M", time.localtime(kept.last_used)),
            )
            for kept in reversed(files)
        ]
        print(render(("data", "written", "of", "last used"), rows))


def run_warm(args: argparse.Namespace) -> None:
    from h5prefetch.cli.warming import warm

    axes, options = tuple(args.axis), dict(args.storage_options)
    print(printable(warm(_settings(args), args.files, args.path, axes, args.dtype, options)))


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
