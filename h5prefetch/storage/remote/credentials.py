"""Finds what `storage_options` leaves out in the stores' variables and files, as their tools do.

It runs in the client, so that a daemon never has to look for credentials. Those of one store come
whole from one source: the options, else the variables, else the files.
"""

import configparser
import contextlib
import json
import os
import re
import shlex
import subprocess
from collections.abc import Mapping

from h5prefetch.errors import AccessError, Error, UsageError
from h5prefetch.model.urls import StorageOptions, Values
from h5prefetch.storage.remote import options as names
from h5prefetch.storage.remote.options import INDIRECT, KEYS, PLACE, Options, is_on

_PROCESS_SECONDS = 120


def gather(given: Mapping[str, Options], urls: Mapping[bytes, bytes]) -> StorageOptions:
    """From the options that were given for each scheme."""
    found = {scheme: _completed(options, scheme) for scheme, options in given.items()}
    return StorageOptions(_flat(found), tuple(urls.items()), _flat(given))


def renewed(storage: StorageOptions) -> StorageOptions:
    """With the keys that are found now, unless they are for another endpoint."""
    found = {scheme: of_scheme(storage.values, scheme) for scheme, _, _ in storage.values}
    for scheme in found.keys() & PLACE:
        with contextlib.suppress(Error):
            new = _completed(of_scheme(storage.given, scheme), scheme)
            same = all(new.get(name) == found[scheme].get(name) for name in PLACE[scheme])
            if same and names.has_credentials(new, scheme):
                found[scheme] = new
    return StorageOptions(_flat(found), storage.urls, storage.given)


def of_scheme(values: Values, scheme: str) -> Options:
    return {name: value for each, name, value in values if each == scheme}


def _flat(options: Mapping[str, Options]) -> Values:
    return tuple(sorted((scheme, *pair) for scheme in options for pair in options[scheme].items()))


def _completed(given: Options, scheme: str) -> Options:
    if scheme not in PLACE:
        path = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
        return given | ({"netrc": os.path.abspath(path)} if os.path.isfile(path) else {})
    found = _variables(scheme)
    if _name_credentials(given, scheme) or "profile" in given:
        kept = found.keys() & {"profile", *PLACE[scheme], *names.AUTHORITIES}
        found = {name: found[name] for name in kept}
    options = found | given
    if scheme == "s3":
        return _with_aws_profile(options, _name_credentials(given, scheme))
    return _with_google_key(options) if scheme == "gs" else options


def _name_credentials(options: Options, scheme: str) -> bool:
    """Even a part of some, since the rest of them would be of no use from another source."""
    direct = options.keys() & {"service_account", *KEYS[scheme], *INDIRECT[scheme]}
    return bool(direct - names.AUTHORITIES) or is_on(options, "skip_signature")


def _variables(scheme: str) -> Options:
    known = names.known(scheme) - names.TRANSPORT - {"machine_credentials"}
    # In this order the more specific wins: AWS_REGION over AWS_DEFAULT_REGION, and so on.
    own = sorted(name for name in os.environ if re.match(names.PREFIXES[scheme].upper(), name))
    pairs = ((names.spelled(name, scheme), os.environ[name]) for name in own)
    return {name: value for name, value in pairs if name in known and value}


def _with_aws_profile(options: Options, settled: bool) -> Options:
    name = options.pop("profile", "")
    config, secrets = _aws_file("CONFIG", "config"), _aws_file("SHARED_CREDENTIALS", "credentials")
    profiles = {each.removeprefix("profile "): values for each, values in config.items()}
    if name not in {"", "default", *profiles, *secrets}:
        there = sorted(each for each in {*profiles, *secrets} if " " not in each)
        raise UsageError(
            f"~/.aws has no profile {name!r:.60}, only {there}; check 'profile' in "
            "storage_options, and AWS_PROFILE"
        )
    sources = [each.get(name or "default", {}) for each in (secrets, profiles)]
    profile = sources[1] | sources[0]
    services = config.get(f"services {profile['services']}") if "services" in profile else {}
    if services is None:
        raise UsageError(f"~/.aws/config has no section [services {profile['services']}]; add it")
    for nested in (profile.get("s3", ""), services.get("s3", "")):
        profile |= _spelled(dict(re.findall(r"(\w+) *= *(\S+)", nested)))
    options = {key: profile[key] for key in profile.keys() & PLACE["s3"]} | options
    if settled or "access_key_id" in options or is_on(options, "skip_signature"):
        return options
    keys = next((each for each in sources if "access_key_id" in each), {})
    if not keys and "credential_process" in profile:
        keys = _from_process(profile["credential_process"])
    options = {key: options[key] for key in options.keys() - KEYS["s3"]}
    return options | {key: keys[key] for key in keys.keys() & KEYS["s3"]}


def _aws_file(variable: str, name: str) -> dict[str, Options]:
    path = os.path.expanduser(os.environ.get(f"AWS_{variable}_FILE") or f"~/.aws/{name}")
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, "utf-8-sig")
    except (configparser.Error, UnicodeError):
        raise UsageError(f"{path} is not in the form that `aws configure` writes") from None
    titles = {" ".join(re.findall(r"[^\s\"']+", each)): each for each in parser.sections()}
    return {title: _spelled(parser[each]) for title, each in titles.items()}


def _spelled(section: Mapping[str, str]) -> Options:
    return {names.spelled(key, "s3"): value for key, value in section.items() if value}


def _from_process(command: str) -> Options:
    try:
        found = json.loads(subprocess.check_output(shlex.split(command), timeout=_PROCESS_SECONDS))
        key, secret = found["AccessKeyId"], found["SecretAccessKey"]
        return _spelled({"key": key, "secret": secret, "token": found.get("SessionToken")})
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        raise AccessError(
            "the credential_process of the AWS profile gave no keys; run it yourself to see why"
        ) from None


def _with_google_key(options: Options) -> Options:
    """A service account's file becomes its text, since a service may not open a client's files."""
    default = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    paths = [options.pop(name, "") for name in ("service_account", "application_credentials")]
    path = paths[0] or paths[1]
    if names.has_credentials(options, "gs") or not (path or os.path.exists(path := default)):
        return options
    try:
        with open(path, encoding="utf-8") as file:
            text = file.read()
        is_key = "private_key" in json.loads(text)
    except (OSError, ValueError, TypeError):
        raise UsageError("the file of Google credentials is missing, or is not JSON") from None
    if is_key:
        return options | {"service_account_key": text}
    return options | {"application_credentials": os.path.abspath(path)}
