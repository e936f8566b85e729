"""Gathers a client's `storage_options`, variables and credential files into plain values.

It runs in the client, so that a daemon never has to look for credentials.
"""

import configparser
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from h5prefetch.errors import ArgumentTypeError, UsageError

Options = dict[str, str]

TRANSPORT = {
    *("timeout", "retries", "headers", "proxy_url", "root_certificate"),
    *("allow_invalid_certificates", "allow_http", "assume_unchanged"),
}
PLACE = {
    "s3": {"endpoint", "region", "virtual_hosted_style_request", "request_payer"},
    "gs": {"endpoint"},
    "az": {"endpoint", "account_name"},
}
KEYS = {
    "s3": {"access_key_id", "secret_access_key", "session_token"},
    "gs": {"service_account_key", "bearer_token"},
    "az": {"account_key", "sas_key", "token"},
}
"""Credentials that are whole in themselves."""
INDIRECT = {
    "s3": {
        *("role_arn", "role_session_name", "web_identity_token_file"),
        *("container_credentials_relative_uri", "container_credentials_full_uri"),
        "container_authorization_token_file",
    },
    "gs": {"application_credentials"},
    "az": {"client_id", "client_secret", "tenant_id", "federated_token_file", "use_azure_cli"},
}
"""These have whoever fetches read a file, or ask another host, to get credentials."""
_CHOICES = {"skip_signature", "machine_credentials"}
_FILES = {"s3": {"profile"}, "gs": {"service_account"}, "az": set[str]()}

_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_(storage_)?"}
# What fsspec's file systems and the stores' own tools call the same things.
_SYNONYMS = {
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "base_url": "endpoint",
    "default_region": "region",
    "region_name": "region",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "requester_pays": "request_payer",
    "service_account_path": "service_account",
    "access_key": "account_key",
    "sas_token": "sas_key",
    "default_headers": "headers",
    "max_retries": "retries",
}
_TOKEN = {"s3": "session_token", "gs": "bearer_token"}
_GROUPS = {"config", "client_options", "retry_config", "client_kwargs"}
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60}


def check(given: Any) -> None:
    """Refuse what no store knows. A message never quotes a value."""
    if not isinstance(given, Mapping | None):
        raise ArgumentTypeError(f"storage_options must be a dict, not {type(given).__name__}")
    for name, _ in _flat(given or {}):
        if not any(_spelled(name, scheme) in _known(scheme) for scheme in PLACE):
            near = difflib.get_close_matches(name, sorted(set().union(*map(_known, PLACE))), 1)
            hint = f"did you mean {near[0]!r}?" if near else "docs/remote.md lists them"
            raise UsageError(f"storage_options has no option {name!r:.60}; {hint}")


def gather(given: Mapping[str, Any] | None, scheme: str) -> Options:
    """The options for one scheme. Credentials that were given shut out all that are found."""
    known = _known(scheme)
    pairs = ((_spelled(name, scheme), value) for name, value in _flat(given or {}))
    options = {name: _text(name, value) for name, value in pairs if name in known}
    if scheme not in PLACE:
        return options
    found = _variables(scheme)
    if has_credentials(options, scheme) or options.keys() & _FILES[scheme]:
        found = {name: value for name, value in found.items() if name in PLACE[scheme]}
    options = found | options
    if scheme == "s3":
        options = _aws_profile(options) | options
        options.pop("profile", None)
    if scheme == "gs":
        _read_google_key(options)
    return options


def has_credentials(options: Options, scheme: str) -> bool:
    """Whether obstore could do without the address at which a cloud machine hands out its own."""
    whole = {
        "s3": [{"access_key_id", "secret_access_key"}],
        "gs": [{"service_account_key"}, {"bearer_token"}, {"application_credentials"}],
        "az": [*({name} for name in KEYS["az"]), {"client_id", "client_secret", "tenant_id"}],
    }
    return is_on(options, "skip_signature") or any(each <= set(options) for each in whole[scheme])


def is_on(options: Options, name: str) -> bool:
    return options.get(name, "").lower() in ("true", "1", "yes", "on")


def _known(scheme: str) -> set[str]:
    if scheme not in PLACE:
        return TRANSPORT
    return TRANSPORT.union(PLACE[scheme], KEYS[scheme], INDIRECT[scheme], _FILES[scheme], _CHOICES)


def _flat(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        if name in _GROUPS and isinstance(value, Mapping):
            yield from _flat(value)
        elif value is not None and value != "":
            yield str(name), value


def _spelled(name: str, scheme: str) -> str:
    name = re.sub(f"^{_PREFIXES.get(scheme, '')}", "", name.lower())
    return _TOKEN.get(scheme, name) if name == "token" else _SYNONYMS.get(name, name)


def _text(name: str, value: Any) -> str:
    if name == "headers":
        if not isinstance(value, Mapping) or not all(
            isinstance(each, str) and each.isprintable() and each.isascii()
            for each in (*value, *value.values())
        ):
            raise UsageError("storage_options['headers'] must be a dict of printable ASCII text")
        return json.dumps(dict(value))
    if name == "timeout":
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
        match = re.fullmatch(r"(\d+(?:\.\d*)?) *([a-z]*)", str(seconds))
        if not match or match[2] not in _SECONDS or not 0 < float(match[1]) < 1e6:
            raise UsageError("storage_options['timeout'] must be a number of seconds, above 0")
        return str(float(match[1]) * _SECONDS[match[2]])
    if name == "retries" and not re.fullmatch(r"[0-9]{1,4}", str(value)):
        raise UsageError("storage_options['retries'] must be a whole number from 0 to 9999")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping) and name == "service_account_key":
        return json.dumps(dict(value))
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | int):
        raise ArgumentTypeError(f"storage_options[{name!r}] cannot be a {type(value).__name__}")
    return str(value)


def _variables(scheme: str) -> Options:
    known = _known(scheme) - TRANSPORT - {"machine_credentials"}
    # In this order the more specific wins: AWS_REGION over AWS_DEFAULT_REGION, and so on.
    names = sorted(name for name in os.environ if re.match(_PREFIXES[scheme].upper(), name))
    pairs = ((_spelled(name, scheme), os.environ[name]) for name in names)
    return {name: value for name, value in pairs if name in known and value}


def _aws_profile(options: Options) -> Options:
    """The keys, region and endpoint in the files that `aws configure` writes."""
    profile = options.get("profile", "default")
    sections = [
        ("AWS_CONFIG_FILE", "config", profile if profile == "default" else f"profile {profile}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", profile),
    ]
    wanted = PLACE["s3"] if has_credentials(options, "s3") else PLACE["s3"] | KEYS["s3"]
    found: dict[str, str] = {}
    for variable, name, section in sections:
        path = os.path.expanduser(os.environ.get(variable) or f"~/.aws/{name}")
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(path)
        except (configparser.Error, UnicodeError):
            raise UsageError(f"{path} is not in the form that `aws configure` writes") from None
        if parser.has_section(section):
            found |= {_spelled(key, "s3"): value for key, value in parser.items(section)}
    return {name: value for name, value in found.items() if name in wanted and value}


def _read_google_key(options: Options) -> None:
    """A service account's file becomes its text, since a service may not open a client's files."""
    default = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    path = options.pop("service_account", "") or options.pop("application_credentials", "")
    if not path and (has_credentials(options, "gs") or not os.path.exists(path := default)):
        return
    try:
        with open(path, encoding="utf-8") as file:
            text = file.read()
        is_key = "private_key" in json.loads(text)
    except (OSError, ValueError, TypeError):
        raise UsageError("the file of Google credentials is missing, or is not JSON") from None
    if is_key:
        options["service_account_key"] = text
    else:
        options["application_credentials"] = os.path.abspath(path)
