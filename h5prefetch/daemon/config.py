"""The daemon's settings, resolved from flags, variables, a TOML file and the machine.

Nothing here looks at a GPU, a group or a data folder, so a file can be checked on any machine.
"""

import json
import os
from typing import Any, Literal

import msgspec

from h5prefetch.daemon import settings
from h5prefetch.errors import ConfigError
from h5prefetch.model.sizes import format_size, parse_size
from h5prefetch.system import machine

DEFAULT_HOST_CACHE = "25%"
DEFAULT_DEVICE_CACHE = "10%"


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """Checked settings. The device and disk caches wait for more: a GPU, and a disk."""

    host_cache: int
    host_is_default: bool = False
    """If so, all of this user's daemons together have that much."""
    device_cache: str | dict[str, str] = DEFAULT_DEVICE_CACHE
    """One size for every GPU, or sizes by index, by UUID and for `default`."""
    disk_cache: str = "auto"
    """Or a size, or a percentage of the free space."""
    cache_dir: str | None = None
    backend: Literal["auto", "kvikio", "posix"] = "auto"
    threads: int
    """Decoding threads."""
    reads: int = 32
    """Reads in flight."""
    socket: str | None = None
    allow_groups: tuple[str, ...] = ()
    roots: tuple[str, ...] = ()
    metrics: tuple[str, int] | None = None

    def device_budget(self, index: int, uuid: str, total: int) -> int:
        """The bytes that the daemon may use on a GPU of `total` bytes. A UUID beats an index."""
        if isinstance(self.device_cache, str):
            return min(total, parse_size(self.device_cache, total))
        sizes = {settings.gpu_key(key): size for key, size in self.device_cache.items()}
        keys = (settings.gpu_key(uuid), str(index), "default")
        size = next((sizes[key] for key in keys if key in sizes), DEFAULT_DEVICE_CACHE)
        return min(total, parse_size(size, total))


async def load(
    config: str | None = None,
    socket: str | None = None,
    host_cache: str | None = None,
    device_cache: str | None = None,
    disk_cache: str | None = None,
    cache_dir: str | None = None,
) -> Config:
    """Resolve the settings. The arguments are the flags, which beat variables, then the file."""
    values: dict[str, Any] = {}
    if named := _given("config", config):
        values |= await _from_file(*named)
    flags = {"socket": socket, "host_cache": host_cache, "device_cache": device_cache}
    flags |= {"disk_cache": disk_cache, "cache_dir": cache_dir}
    for name, flag in flags.items():
        if given := _given(name, flag):
            values[name] = settings.check(name, *given)
    values["host_is_default"] = "host_cache" not in values
    values["host_cache"] = _host_bytes(values.get("host_cache", DEFAULT_HOST_CACHE))
    if "threads" not in values:
        values["threads"] = machine.cores()
    return Config(**values)


def describe(config: Config) -> str:
    """The settings as TOML that loads to the same sizes and places."""
    lines = [
        "[cache]",
        f"host = {config.host_cache}  # {format_size(config.host_cache)}",
        f"device = {_toml(config.device_cache)}",
        f"disk = {_toml(config.disk_cache)}",
        f"directory = {_toml(config.cache_dir)}" if config.cache_dir else "# directory: none",
        "",
        "[io]",
        f"backend = {_toml(config.backend)}",
        f"threads = {config.threads}",
        f"reads = {config.reads}",
        "",
        "[server]",
        f"socket = {_toml(config.socket)}" if config.socket else "# socket: the user's own",
        f"allow_groups = {_toml(config.allow_groups)}",
        f"roots = {_toml(config.roots)}",
        f"metrics = {_toml(_address(*config.metrics))}" if config.metrics else "# metrics: off",
    ]
    return "\n".join(lines)


def _given(name: str, flag: str | None) -> tuple[str, str] | None:
    """A setting's text and where it came from. An empty variable counts as unset."""
    if flag is not None:
        return flag, f"--{name.replace('_', '-')}"
    variable = f"H5PREFETCH_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    return (text, variable) if text else None


async def _from_file(path: str, source: str) -> dict[str, Any]:
    values = await settings.read_file(os.path.expanduser(path), source)
    if values.get("allow_groups") and not values.get("roots"):
        raise ConfigError(
            f"{path}: [server] allow_groups would let others read any file that the daemon can: "
            'name the folders to serve, as roots = ["/data"]'
        )
    return values


def _host_bytes(size: str) -> int:
    return parse_size(size, machine.memory_limit() if "%" in size else None)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{_toml(key)} = {_toml(size)}" for key, size in value.items())
        return f"{{ {pairs} }}"
    # JSON's strings and arrays of strings are TOML's too, once accents are left as they are.
    return json.dumps(value, ensure_ascii=False)
