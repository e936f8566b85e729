"""Objects behind plain HTTP.

This uses urllib3, because obstore follows every redirect and cannot be told to ask first, which
`roots` needs. No message quotes the library's own, since those hold the URL's query.
"""

import email.utils
import itertools
import random
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from h5prefetch.errors import Error, MissingFileError, RemoteError, UsageError
from h5prefetch.storage.remote import objects
from h5prefetch.storage.remote.downloads import MOST_REQUESTS
from h5prefetch.storage.remote.objects import Version
from h5prefetch.storage.remote.options import Options, is_on
from h5prefetch.storage.remote.policy import Policy

T = TypeVar("T")

_REDIRECTS = 10
_PASSING = {408, 429, 500, 502, 503, 504}
_LONGEST_RETRY_AFTER = 30
_WHOLE_BYTES = 4 << 20
"""From a server that ignores Range, an object this small is fetched whole for each read."""
_JITTER = random.SystemRandom()
"""The global generator is the user's."""
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class _PassingError(Exception):
    """A fault after which another try may succeed."""

    def __init__(self, cause: str, *, tries: int = 1, pause: float = 0) -> None:
        self.cause, self.tries, self.pause = cause, tries, pause


class Web:
    """The connections of one client that share some options."""

    def __init__(self, options: Options, policy: Policy) -> None:
        self._options, self._policy = options, policy
        self._lock = threading.Lock()
        self._pools: dict[tuple[str, str], urllib3.PoolManager] = {}
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for pool in self._pools.values():
                pool.clear()

    def persist(self, name: str, attempt: Callable[[], T], *, known: bool) -> T:
        """Try until it works. Only a server that is `known` to have answered is waited for."""
        left = objects.retries(self._options)
        for number in itertools.count():
            try:
                return attempt()
            except _PassingError as error:
                fault = error
            except (exceptions.HTTPError, OSError) as error:
                if isinstance(error, Error):
                    raise
                fault = _fault(error, known)
            left -= fault.tries
            pause = objects.FIRST_PAUSE_SECONDS * 2 ** min(number, 16)
            pause = min(pause, objects.LONGEST_PAUSE_SECONDS) * _JITTER.uniform(0.5, 1)
            if left < 0 or self._closed.wait(max(pause, fault.pause)):
                break
        raise objects.unreachable(name, fault.cause)

    def request(
        self, name: str, method: str, url: str, private: dict[str, str], public: dict[str, str]
    ) -> BaseHTTPResponse:
        """The reply after redirects, with its body unread. `private` headers stay on their host."""
        private, home = objects.headers(self._options) | private, urlsplit(url)[:2]
        for _ in range(_REDIRECTS):
            sent = (private if urlsplit(url)[:2] == home else {}) | public
            reply = self._pool(url).urlopen(
                method,
                url,
                headers=sent | {"Accept-Encoding": "identity"},
                redirect=False,
                retries=False,
                preload_content=False,
                decode_content=False,
            )
            if reply.status in _PASSING:
                _discard(reply)
                after = reply.headers.get("Retry-After", "")
                pause = min(int(after), _LONGEST_RETRY_AFTER) if after.isdecimal() else 0
                raise _PassingError(f"the server kept answering {reply.status}", pause=pause)
            if not (location := reply.get_redirect_location()):
                return reply
            _discard(reply)
            url = self._redirected(name, url, location)
        raise RemoteError(f"cannot fetch {name}: it redirects in a circle; check the URL")

    def body(self, reply: BaseHTTPResponse, nbytes: int) -> bytes:
        """With a deadline, since a server that sends a byte now and then never times out."""
        deadline = time.monotonic() + objects.TIMEOUTS_A_REQUEST * objects.timeout(self._options)
        pieces = []
        while nbytes:
            if time.monotonic() > deadline or self._closed.is_set():
                raise TimeoutError
            pieces.append(reply.read1(nbytes))
            if not pieces[-1]:
                raise _PassingError("the connection kept being cut")
            nbytes -= len(pieces[-1])
        return b"".join(pieces)

    def _redirected(self, name: str, url: str, location: str) -> str:
        try:
            target = urljoin(url, location)
            scheme = urlsplit(target).scheme
        except ValueError:
            scheme = ""
        if scheme not in ("https", urlsplit(url).scheme):
            raise RemoteError(
                f"cannot fetch {name}: it redirects to a place that is not HTTPS; give the URL "
                "that it leads to, if you trust that"
            )
        if not self._policy.admits(target):
            raise self._policy.outside(f"{name} redirects to a place")
        return target

    def _pool(self, url: str) -> urllib3.PoolManager:
        scheme, host = urlsplit(url)[:2]
        with self._lock:
            if (scheme, host) not in self._pools:
                self._pools[scheme, host] = self._new_pool(scheme, host)
            return self._pools[scheme, host]

    def _new_pool(self, scheme: str, host: str) -> urllib3.PoolManager:
        options = self._options
        settings: dict[str, Any] = {"maxsize": MOST_REQUESTS, "timeout": objects.timeout(options)}
        if scheme == "https":
            context = settings["ssl_context"] = ssl.create_default_context()
            if "root_certificate" in options:
                context.load_verify_locations(cadata=options["root_certificate"])
            if is_on(options, "allow_invalid_certificates"):
                context.check_hostname, settings["cert_reqs"] = False, ssl.CERT_NONE
        usual = (
            None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
        )
        if proxy := options.get("proxy_url", usual):
            proxy, login = _without_login(proxy if "://" in proxy else f"http://{proxy}")
            sent = urllib3.make_headers(proxy_basic_auth=login)
            return urllib3.ProxyManager(proxy, proxy_headers=sent, **settings)
        return urllib3.PoolManager(**settings)


class WebObject:
    """A `RemoteObject`. `url` gives the URL for a method, since a signature is for just one."""

    def __init__(
        self, web: Web, name: str, address: str, url: Callable[[str], str], sent: dict[str, str]
    ) -> None:
        self.address = address
        self._web, self._name, self._url, self._sent = web, name, url, sent

    @classmethod
    def at(cls, web: Web, name: str, address: str, url: str) -> "WebObject":
        url, login = _without_login(url)
        sent = (
            {"Authorization": urllib3.make_headers(basic_auth=login)["authorization"]}
            if login
            else {}
        )
        return cls(web, name, address, lambda _: url, sent)

    def look(self) -> Version:
        version, young = self._web.persist(self._name, self._look, known=False)
        if young:
            # Another write within the same second would leave its time as it is.
            time.sleep(1)
            version, _ = self._web.persist(self._name, self._look, known=True)
        return version

    def fetch(self, version: Version, start: int, stop: int) -> Any:
        return self._web.persist(self._name, lambda: self._fetch(version, start, stop), known=True)

    def _request(self, method: str, public: dict[str, str]) -> BaseHTTPResponse:
        return self._web.request(self._name, method, self._url(method), self._sent, public)

    def _look(self) -> tuple[Version, bool]:
        reply = self._request("HEAD", {})
        _discard(reply)
        length = reply.headers.get("Content-Length", "")
        if reply.status == 200 and length.isdecimal() and int(length) and not _encoding(reply):
            size = int(length)
        else:
            # A URL that is signed for GET refuses HEAD, and only a GET's refusal says why.
            reply = self._request("GET", {"Range": "bytes=0-0"})
            try:
                size = 0 if reply.status == 416 else self._extent(reply)[2]
            finally:
                _discard(reply)
        version = _version(reply, size)
        return version, bool(version.modified) and _age(reply) == 0

    def _fetch(self, version: Version, start: int, stop: int) -> Any:
        conditions = {"Range": f"bytes={start}-{stop - 1}"}
        if version.is_strong:
            conditions["If-Match"] = version.etag
        elif version.modified:
            conditions["If-Unmodified-Since"] = version.modified
        reply = self._request("GET", conditions)
        try:
            if reply.status == 416:
                raise objects.replaced(self._name)
            first, end, size = self._extent(reply)
            # Not every server heeds the conditions.
            if _version(reply, size) != version:
                raise objects.replaced(self._name)
            if not first <= start < stop <= end or end - first > max(stop - start, _WHOLE_BYTES):
                raise RemoteError(
                    f"cannot read parts of {self._name}: its server ignores or alters Range "
                    "requests. Download the file, or serve it with one that heeds them"
                )
            return self._web.body(reply, end - first)[start - first : stop - first]
        except MissingFileError:
            raise objects.replaced(self._name) from None
        finally:
            _discard(reply)

    def _extent(self, reply: BaseHTTPResponse) -> tuple[int, int, int]:
        """Where the body starts and ends in the object, and the object's size."""
        if reply.status not in (200, 206):
            raise objects.refusal(self._name, reply.status, reply.read(1024).decode("latin-1"))
        if _encoding(reply):
            raise RemoteError(
                f"cannot read parts of {self._name}: its server sends it compressed. Turn "
                "Content-Encoding off for it, or download the file"
            )
        length = reply.headers.get("Content-Length", "")
        if reply.status == 200 and length.isdecimal():
            return 0, int(length), int(length)
        if found := _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "")):
            return int(found[1]), int(found[2]) + 1, int(found[3])
        raise RemoteError(
            f"cannot read parts of {self._name}: its server does not say how large it is, or "
            "ignores Range requests. Check that the URL is the file's and not a page's"
        )


def _version(reply: BaseHTTPResponse, size: int) -> Version:
    return Version.of(size, reply.headers.get("ETag"), reply.headers.get("Last-Modified"))


def _age(reply: BaseHTTPResponse) -> float | None:
    """The whole seconds since the object was written, by its server's clock."""
    parse = email.utils.parsedate_to_datetime
    try:
        return (
            parse(reply.headers["Date"]) - parse(reply.headers["Last-Modified"])
        ).total_seconds()
    except (KeyError, TypeError, ValueError):
        return None


def _encoding(reply: BaseHTTPResponse) -> bool:
    return reply.headers.get("Content-Encoding", "").lower() not in ("", "identity")


def _discard(reply: BaseHTTPResponse) -> None:
    """Keep the connection if little of the body is left."""
    if reply.length_remaining is not None and reply.length_remaining <= 4096:
        reply.drain_conn()
    else:
        reply.close()
    reply.release_conn()


def _without_login(url: str) -> tuple[str, str | None]:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    return parts._replace(netloc=host).geturl(), unquote(login) or None


def _fault(error: Exception, known: bool) -> _PassingError:
    if isinstance(error, exceptions.LocationValueError):
        raise UsageError("a URL or a proxy's URL is malformed; check its host and port") from None
    if isinstance(error, exceptions.SSLError | ssl.SSLError) and "EOF" not in str(error):
        return _PassingError(objects.UNTRUSTED, tries=1 if known else 10_000)
    if isinstance(error, exceptions.NewConnectionError | exceptions.ProxyError):
        return _PassingError("no connection could be made", tries=1 if known else 3)
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        return _PassingError("the server kept timing out", tries=3)
    return _PassingError("the connection kept being cut")
