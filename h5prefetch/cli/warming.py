"""Has a private daemon fill a named folder of the disk cache, as a job's daemon would."""

import contextlib
import os
import time
from typing import Any

from h5prefetch.client import ranks
from h5prefetch.client.channel import Channel
from h5prefetch.client.endpoint import PATIENCE_SECONDS, Endpoint
from h5prefetch.daemon.config import Config
from h5prefetch.daemon.disk_cache import NO_ROOM
from h5prefetch.daemon.disk_choice import choose
from h5prefetch.dataset.dataset import Dataset
from h5prefetch.dataset.fields import Field
from h5prefetch.errors import ConfigError, DaemonError, WriteError
from h5prefetch.model.sizes import format_size
from h5prefetch.model.status import ClientStatus
from h5prefetch.storage.remote.names import Given
from h5prefetch.user.progress import ProgressBar

_POLL_SECONDS = 0.1


def warm(
    config: Config, config_file: str | None, files: list[str], field: Field, options: Given
) -> str:
    """Returns what came of it, for the user. Each rank of a launched job waits for all of it."""
    if (choice := choose(config)).off:
        raise ConfigError(f"there is no disk cache: {choice.off}")
    os.environ.update(H5PREFETCH_CACHE_DIR=choice.folder, H5PREFETCH_DISK_CACHE=config.disk_cache)
    os.environ.update({"H5PREFETCH_CONFIG": config_file} if config_file else {})
    rank, world_size = ranks.detect() or (0, 1)
    with contextlib.closing(Endpoint(None).connect()) as daemon:
        data = Dataset(files, field, storage_options=options, socket=daemon.path)
        request = data._binding.open_request(
            None, planned=False, fills=True, rank=rank, world_size=world_size
        )
        with Channel(data._endpoint, request, data._binding.plan) as channel:
            status = _await(channel)
    name, share = repr(field.path), status.disk_share
    if status.disk_advice not in ("", NO_ROOM):
        raise WriteError(f"{name} was not warmed: {status.disk_advice}")
    if not (share or status.disk_advice):
        return f"{name} gains nothing from a disk cache, so nothing was written."
    here = f"{format_size(status.disk_bytes_written)} of it was decoded here"
    held = "all" if share == 1 else f"{share:.0%}"
    return f"{choice.folder} holds {held} of {name}; {here}. {status.disk_advice}".strip()


def _await(channel: Channel[Any]) -> ClientStatus:
    with ProgressBar("h5prefetch: decoding into the disk cache") as bar:
        while (status := channel.stats(PATIENCE_SECONDS)) and status.disk_filling:
            bar.update(status.disk_share, 1)
            time.sleep(_POLL_SECONDS)
    if status is None:
        raise DaemonError("the daemon has gone; run this again, and it goes on from where it was")
    return status
