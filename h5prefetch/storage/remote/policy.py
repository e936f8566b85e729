"""What a daemon will do for a client: whose credentials it uses, and where it fetches from."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from h5prefetch.errors import AccessError
from h5prefetch.storage.remote import objects
from h5prefetch.storage.remote.options import INDIRECT, Options, has_credentials, is_on

VARIABLES = re.compile(r"(AWS|GOOGLE|AZURE|AZURITE|IDENTITY|MSI)_|SERVICE_ACCOUNT")
_HARMLESS_HEADERS = {"Authorization", "Cookie", "User-Agent", "X-Api-Key"}
"""Others, such as Host, could make one URL answer with another's bytes."""


@dataclass(frozen=True)
class Policy:
    private: bool = True
    """Whether the client started this process, so that the machine's credentials are its own."""
    roots: tuple[str, ...] = ()
    """If there are any, nothing outside those that are URLs is fetched."""

    def usable(self, name: str, scheme: str, options: Options) -> Options:
        """The options that a store may be made with."""
        if self.roots:
            barred: list[str] = [
                each for each in ("proxy_url", "allow_invalid_certificates") if each in options
            ]
            barred += sorted(objects.headers(options).keys() - _HARMLESS_HEADERS)
            if barred:
                raise AccessError(
                    f"a daemon with [server] roots does not take {barred[0]!r:.60} from a client; "
                    "leave it out of storage_options, or use a daemon of your own"
                )
        if scheme not in INDIRECT:
            return {key: options[key] for key in options if self.private or key != "netrc"}
        if self.private and is_on(options, "machine_credentials"):
            return options
        if not self.private:
            options = {key: value for key, value in options.items() if key not in INDIRECT[scheme]}
        if has_credentials(options, scheme):
            return options
        more = "'machine_credentials' for the role of this machine or container"
        if not self.private:
            more = "stop using the service, which never fetches with credentials of its own"
        raise AccessError(
            f"there are no credentials for {name}. Give keys in storage_options or the store's "
            f"usual variables, set 'skip_signature' for a public bucket, or {more}"
        )

    def admits(self, url: str) -> bool:
        return not self.roots or any(_is_under(url, root) for root in self.roots)

    def outside(self, what: str) -> AccessError:
        return AccessError(
            f"{what} outside what this daemon serves ({', '.join(self.roots)}); add a prefix of "
            "that URL to [server] roots, or use a daemon of your own"
        )


def drop_own_credentials() -> None:
    """For a daemon, whose clients bring their own."""
    for name in list(filter(VARIABLES.match, os.environ)):
        del os.environ[name]


def _is_under(url: str, root: str) -> bool:
    try:
        (*place, path), (*allowed, prefix) = _parts(url), _parts(root)
    except ValueError:
        return False
    # Servers differ in what they take for a step up, so anything like one is refused.
    climbs = re.search(r"[/\\]\.\.($|[/\\;])|[\\\0]", unquote(path))
    return place == allowed and not climbs and f"{path}/".startswith(prefix.rstrip("/") + "/")


def _parts(url: str) -> tuple[str, str | None, int | None, str]:
    parts = urlsplit(url)
    if re.search(r"[\\@\s]", parts.netloc):
        raise ValueError("parsers disagree on such a host")
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    return parts.scheme, parts.hostname, port, unquote(parts.path)
