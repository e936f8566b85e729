"""The options that each store knows, and the plain values that `storage_options` comes to."""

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
        *("container_authorization_token_file", "metadata_endpoint", "sts_endpoint"),
    },
    "gs": {"application_credentials"},
    "az": {
        *("client_id", "client_secret", "tenant_id", "federated_token_file", "use_azure_cli"),
        *("msi_endpoint", "authority_host"),
    },
}
"""These have whoever fetches read a file, or ask another host, to get credentials."""
AUTHORITIES = {"metadata_endpoint", "sts_endpoint", "msi_endpoint", "authority_host"}
"""Of those, the ones that only say where to ask."""
_CHOICES = {"skip_signature", "machine_credentials"}
_FILES = {"s3": {"profile"}, "gs": {"service_account"}, "az": set[str]()}

PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_(storage_)?"}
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
    "default_profile": "profile",
    "ec2_metadata_service_endpoint": "metadata_endpoint",
    "endpoint_url_sts": "sts_endpoint",
}
_TOKEN = {"s3": "session_token", "gs": "bearer_token"}
_GOOGLE_WAYS: dict[str, Options] = {
    "anon": {"skip_signature": "true"},
    "cloud": {"machine_credentials": "true"},
    "google_default": {},
}
"""Words that gcsfs takes as its `token`."""
_GROUPS = {"config", "client_options", "retry_config", "client_kwargs"}
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60}


def check(given: Any) -> None:
    """Refuse what no store knows. A message never quotes a value."""
    if not isinstance(given, Mapping | None):
        raise ArgumentTypeError(f"storage_options must be a dict, not {type(given).__name__}")
    for name, _ in _flat(given or {}):
        if not any(spelled(name, scheme) in known(scheme) for scheme in PLACE):
            near = difflib.get_close_matches(name, sorted(set().union(*map(known, PLACE))), 1)
            hint = f"did you mean {near[0]!r}?" if near else "docs/remote.md lists them"
            raise UsageError(f"storage_options has no option {name!r:.60}; {hint}")


def plain(given: Mapping[str, Any] | None, scheme: str) -> Options:
    """Those of the given options that are for this scheme."""
    values = dict(_flat(given or {}))
    # Three stores have a `token`, and it must reach only its own.
    if scheme != "s3" and any(spelled(name, "s3") == "access_key_id" for name in values):
        values.pop("token", None)
    if scheme == "gs" and "token" in values:
        values |= _google_token(values.pop("token"))
    pairs = ((spelled(name, scheme), value) for name, value in values.items())
    return {name: _text(name, value) for name, value in pairs if name in known(scheme)}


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


def known(scheme: str) -> set[str]:
    if scheme not in PLACE:
        return TRANSPORT
    return TRANSPORT.union(PLACE[scheme], KEYS[scheme], INDIRECT[scheme], _FILES[scheme], _CHOICES)


def _flat(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        if name in _GROUPS and isinstance(value, Mapping):
            yield from _flat(value)
        elif value is not None and value != "":
            yield str(name), value


def spelled(name: str, scheme: str) -> str:
    name = re.sub(f"^{PREFIXES.get(scheme, '')}", "", name.lower())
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
    if name == "service_account" and isinstance(value, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(value))
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | int):
        raise ArgumentTypeError(f"storage_options[{name!r}] cannot be a {type(value).__name__}")
    return str(value)


def _google_token(token: Any) -> Mapping[str, Any]:
    """As gcsfs reads it."""
    if isinstance(token, Mapping):
        if "private_key" not in token:
            raise UsageError("storage_options['token'] is no service account's key; give its file")
        return {"service_account_key": token}
    text = _text("token", token)
    if text in ("cache", "browser"):
        raise UsageError(
            f"storage_options['token'] cannot be {text!r}; leave it out, and log in with "
            "`gcloud auth application-default login`"
        )
    if text.endswith(".json") or text.startswith(("/", "~", ".")) or os.path.exists(text):
        return {"service_account": text}
    return _GOOGLE_WAYS.get(text, {"bearer_token": text})
