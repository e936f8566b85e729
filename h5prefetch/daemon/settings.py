"""The settings file's keys, and the check of each value as a person wrote it.

Every complaint names where the value came from: the file and key, the flag or the variable.
"""

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from typing import Any

import aiofiles

from h5prefetch.errors import ConfigError
from h5prefetch.model.sizes import parse_size
from h5prefetch.model.urls import is_url

# Each section's keys, and the attribute of `Config` that each one sets.
_SECTIONS = {
    "cache": {
        "host": "host_cache",
        "device": "device_cache",
        "disk": "disk_cache",
        "directory": "cache_dir",
    },
    "io": {key: key for key in ("backend", "threads", "reads")},
    "server": {key: key for key in ("socket", "allow_groups", "roots", "metrics")},
}
_BACKENDS = ("auto", "kvikio", "posix")
_LARGEST_FILE = 1 << 20
_MOST_THREADS = 4096
_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[^\]\s]+)\]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,9})")


async def read_file(path: str, source: str) -> dict[str, Any]:
    """The checked values in a settings file, by attribute of `Config`."""
    folder = os.path.dirname(os.path.abspath(path))
    values = {}
    for section, table in _parse(await _text(path, source), path).items():
        if section not in _SECTIONS or not isinstance(table, dict):
            raise ConfigError(f"{path}: {_bad_section(section, table)}")
        for key, value in table.items():
            if (name := _SECTIONS[section].get(key)) is None:
                raise ConfigError(f"{path}: unknown key [{section}] {key}: {_advice(key, section)}")
            values[name] = check(name, value, f"{path}: [{section}] {key}", folder)
    return values


def check(name: str, value: object, source: str, folder: str = "") -> object:
    """The value for one attribute of `Config`. Relative paths start from `folder`."""
    checks: dict[str, Callable[[object], object]] = {
        "host_cache": _host_size,
        "device_cache": _device_sizes,
        "disk_cache": _disk_size,
        "cache_dir": lambda value: _path(_string(value), folder),
        "backend": _backend,
        "threads": _count,
        "reads": _count,
        "socket": lambda value: _path(_string(value).removeprefix("ipc://"), folder),
        "allow_groups": _groups,
        "roots": lambda value: tuple(_root(_string(root), folder) for root in _listed(value)),
        "metrics": _metrics,
    }
    try:
        return checks[name](value)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def gpu_key(name: str) -> str:
    """One spelling for a GPU's index or UUID, with or without nvidia-smi's prefix and dashes."""
    key = re.sub(r"^(gpu|mig|cuda)[-:]?", "", name.strip().lower()).replace("-", "")
    return str(int(key)) if re.fullmatch(r"[0-9]{1,4}", key) else key


async def _text(path: str, source: str) -> str:
    try:
        async with aiofiles.open(path, "rb") as file:
            data = await file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(
            f"cannot read the settings file {path!r}: {error.strerror}. Check {source}"
        ) from None
    if len(data) > _LARGEST_FILE:
        raise ConfigError(f"{path} is over 1 MiB, so it is no settings file. Check {source}")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8: save the file as UTF-8") from None


def _parse(text: str, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n")
        line = lines[int(place[1]) - 1 if place else -1].strip()
        raise ConfigError(
            f"{path} is not valid TOML: {error}: {line[:80]!r}. Write each key once, under its "
            '[section], with text in straight quotes, as host = "8GiB"'
        ) from None


def _bad_section(name: str, value: object) -> str:
    if name in _SECTIONS:
        return f"{name} is a section: write [{name}] once, with its keys below it"
    if not isinstance(value, dict):
        return f"the key {name} is outside any section: {_advice(name, None)}"
    near = _nearest(name, _SECTIONS)
    hint = f"did you mean [{near}]?" if near else "the sections are [cache], [io] and [server]"
    return f"unknown section [{name}]: {hint}"


def _advice(key: str, section: str | None) -> str:
    """The key that was probably meant, in any section, also when spelled as its flag is."""
    spellings = {
        spelling: f"[{title}] {right}"
        for title, keys in _SECTIONS.items()
        for right, name in keys.items()
        for spelling in (right, name)
    }
    if near := _nearest(key, spellings):
        return f"did you mean {spellings[near]}?"
    known = _SECTIONS[section] if section else dict.fromkeys(spellings.values())
    return f"the keys are {', '.join(known)}"


def _nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(choices), n=1)), None)


def _size(value: Any) -> str:
    size = parse_size(value, total=1 << 40)
    text = str(value).strip()
    if 0 < size < 1024 and text[-1].isdigit():
        raise ConfigError(f'{value!r} means {size} bytes: add a unit, as "{size}GiB"')
    return text


def _host_size(value: object) -> str:
    size = _size(value)
    if parse_size(size, total=1 << 40) == 0:
        raise ConfigError(f'{value!r} leaves no room for a batch: give a size, as "8GiB"')
    return size


def _disk_size(value: object) -> str:
    word = str(value).strip().lower()
    if word == "auto":
        return word
    if word in ("off", "none", "no", "false"):
        return "0"
    try:
        return _size(value)
    except ConfigError as error:
        raise ConfigError(f'{error}; or "auto", or 0 for no disk cache') from None


def _device_sizes(value: object) -> str | dict[str, str]:
    if isinstance(value, list):
        value = {str(index): size for index, size in enumerate(value)}
    elif isinstance(value, str) and "=" in value:
        value = dict(pair.strip().partition("=")[::2] for pair in value.split(","))
    if not isinstance(value, dict):
        return _size(value)
    for name in value:
        if not re.fullmatch(r"default|[0-9]{1,4}|[0-9a-f]{32}", gpu_key(name)):
            raise ConfigError(
                f"{name!r} names no GPU: use an index, a whole UUID from `nvidia-smi -L`, "
                'or "default"'
            )
    if len({gpu_key(name) for name in value}) < len(value):
        raise ConfigError(f"one GPU is named twice among {', '.join(value)}: keep one")
    return {name.strip(): _size(size) for name, size in value.items()}


def _backend(value: object) -> str:
    name = str(value).strip().lower()
    if name in _BACKENDS:
        return name
    near = _nearest(name, _BACKENDS)
    hint = f'did you mean "{near}"?' if near else 'use "auto", "kvikio" or "posix"'
    raise ConfigError(f"{value!r} is not a backend: {hint}")


def _count(value: object) -> int:
    digits = re.fullmatch(r"([0-9]{1,9})(\.0+)?", str(value).strip())
    if digits and 1 <= int(digits[1]) <= _MOST_THREADS:
        return int(digits[1])
    raise ConfigError(
        f"{value!r} is not a whole number from 1 to {_MOST_THREADS}: "
        "give one, or leave the key out for the default"
    )


def _string(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ConfigError(f"{value!r} is not a name or a path: write one, in quotes")
    return value


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _groups(value: object) -> tuple[str, ...]:
    names = [str(name) if type(name) is int else _string(name).strip() for name in _listed(value)]
    if any("," in name for name in names):
        raise ConfigError(f'{value!r} joins names with a comma: list them, as ["lab", "guests"]')
    return tuple(names)


def _root(text: str, folder: str) -> str:
    if not is_url(text.encode()):
        return _path(text, folder)
    if not re.fullmatch(r"\w+://[^/@?#*\s]+(/[^?#*]*)?", text):
        raise ConfigError(
            "a URL here is a host or a bucket and a folder, with no login, query or *"
        )
    return text


def _path(text: str, folder: str) -> str:
    if text.startswith(("$", "%")) or "://" in text:
        raise ConfigError(f"{text!r} is not a plain path: write it out in full, from / or ~")
    return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))


def _metrics(value: object) -> tuple[str, int] | None:
    if value is False or value == "":
        return None
    match = _ADDRESS.fullmatch(str(value).strip())
    if not match or not 1 <= int(match["port"]) <= 65535:
        raise ConfigError(
            f'{value!r} is not an address: give a port, as 9464, or "HOST:PORT", as "0.0.0.0:9464"'
        )
    return match["v6"] or match["host"] or "127.0.0.1", int(match["port"])
