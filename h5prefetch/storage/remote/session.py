"""One client's dealings with web servers: connections, redirects, logins and rate limits.

This uses urllib3, because obstore follows every redirect and cannot be told to ask first, which
`roots` and credentials need. No message quotes the library's own, since those hold the URL's query.
"""

import base64
import contextlib
import email.utils
import functools
import http.client
import http.cookiejar
import netrc
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from h5prefetch.errors import AccessError, Error, RemoteError, UsageError
from h5prefetch.storage.remote import objects
from h5prefetch.storage.remote.objects import MOST_REQUESTS, PassingError
from h5prefetch.storage.remote.options import Options, is_on
from h5prefetch.storage.remote.policy import Policy

T = TypeVar("T")
Headers = dict[str, str]

_REDIRECTS = 10
_LONGEST_WAIT_SECONDS = 900
_SPENT_QUOTA = re.compile(r"\br=0 *; *t=(\d+)|\bt=(\d+) *; *r=0\b|\breset=(\d+)")
"""In a `RateLimit` header, which may list quotas that are not spent too."""


class WebSession:
    """Safe to call from many threads."""

    def __init__(self, options: Options, policy: Policy, closed: threading.Event) -> None:
        self._options, self._policy, self._closed = options, policy, closed
        self._headers = objects.headers(options)
        self._lock = threading.Lock()
        self._pools: dict[tuple[str, str], urllib3.PoolManager] = {}
        self._cookies = http.cookiejar.CookieJar()
        self._asks_for_login: set[tuple[str, str]] = set()
        self._not_before: dict[tuple[str, str], float] = {}

    def close(self) -> None:
        with self._lock:
            for pool in self._pools.values():
                pool.clear()

    def persist(self, name: str, attempt: Callable[[], T]) -> T:
        return objects.persist(name, _translated(name)(attempt), self._options, self._closed)

    def request(
        self, name: str, method: str, urls: tuple[str, str], private: Headers, public: Headers
    ) -> tuple[BaseHTTPResponse, str]:
        """The reply after redirects, with its body unread, and the URL that gave it.

        `urls` are the object's own, on whose host `private` headers stay, and the one to ask.
        """
        private, home, url = self._headers | private, urlsplit(urls[0])[:2], urls[1]
        # Credentials that were given shut out all others.
        given = bool(private.keys() & {"Authorization", "Cookie"}) or name[:4] != "http"
        for _ in range(_REDIRECTS):
            site, login = urlsplit(url)[:2], {} if given else self._login(url)
            sent = (private if site == home else login) | public
            if site in self._asks_for_login:
                sent |= login
            reply = self._send(name, method, url, sent)
            if location := reply.get_redirect_location():
                discard(reply)
                url = self._redirected(name, url, location)
            elif reply.status == 401 and login and "Authorization" not in sent:
                discard(reply)
                self._asks_for_login.add(site)
            elif site != home and method == "GET" and _wants_login(reply):
                discard(reply)
                raise _login_needed(name, urlsplit(url).hostname, reply.status, bool(login))
            else:
                return reply, url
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
                raise ConnectionError
            nbytes -= len(pieces[-1])
        return b"".join(pieces)

    def _send(self, name: str, method: str, url: str, sent: Headers) -> BaseHTTPResponse:
        site = urlsplit(url)[:2]
        while (left := self._not_before.get(site, 0) - time.monotonic()) > 0:
            if self._closed.wait(left):
                raise objects.abandoned(name)
        request = urllib.request.Request(url, headers=sent | {"Accept-Encoding": "identity"})
        self._cookies.add_cookie_header(request)
        reply = self._pool(*site).urlopen(
            method,
            url,
            headers={key.title(): value for key, value in request.header_items()},
            redirect=False,
            retries=False,
            preload_content=False,
            decode_content=False,
        )
        if "Set-Cookie" in reply.headers:
            self._cookies.extract_cookies(cast(http.client.HTTPResponse, reply), request)
        if reply.status not in objects.PASSING:
            return reply
        discard(reply)
        if (seconds := _told_to_wait(reply)) > _LONGEST_WAIT_SECONDS:
            raise RemoteError(
                f"cannot fetch {name}: {urlsplit(url).hostname} answered {reply.status}, and takes "
                f"no request for {seconds:.0f} s. Try again then, or log in for a higher limit"
            )
        self._not_before[site] = max(self._not_before.get(site, 0), time.monotonic() + seconds)
        raise objects.refusal(name, reply.status)

    def _login(self, url: str) -> Headers:
        """Never the `default` entry, which any redirect could collect."""
        entry = self._netrc.get(urlsplit(url).hostname or "")
        return basic(f"{entry[0]}:{entry[2]}") if entry else {}

    @functools.cached_property
    def _netrc(self) -> dict[str, Any]:
        """A file that cannot be used is no reason to fail where no login is needed."""
        with contextlib.suppress(KeyError, OSError, UnicodeError, netrc.NetrcParseError):
            hosts = netrc.netrc(self._options["netrc"]).hosts
            return {host.lower(): hosts[host] for host in hosts.keys() - {"default"}}
        return {}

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
        # urllib3 and `urlsplit` have to agree on the host, or a login could go to the wrong one.
        if re.search(r"[\\@\s]", urlsplit(target).netloc):
            raise RemoteError(f"cannot fetch {name}: it redirects to a malformed URL")
        return target

    def _pool(self, scheme: str, host: str) -> urllib3.PoolManager:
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
            proxy, login = without_login(proxy if "://" in proxy else f"http://{proxy}")
            sent = urllib3.make_headers(proxy_basic_auth=login)
            return urllib3.ProxyManager(proxy, proxy_headers=sent, **settings)
        return urllib3.PoolManager(**settings)


def discard(reply: BaseHTTPResponse) -> None:
    """Keep the connection if little of the body is left."""
    if reply.length_remaining is not None and reply.length_remaining <= 4096:
        reply.drain_conn()
    else:
        reply.close()
    reply.release_conn()


def is_page(reply: BaseHTTPResponse) -> bool:
    return reply.status == 200 and reply.headers.get("Content-Type", "").startswith("text/html")


def without_login(url: str) -> tuple[str, str | None]:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    return parts._replace(netloc=host).geturl(), unquote(login) or None


def basic(login: str) -> Headers:
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


def seconds_between(reply: BaseHTTPResponse, first: str, last: str) -> float | None:
    """Of the times in two headers, and so by the server's own clock."""
    parse = email.utils.parsedate_to_datetime
    try:
        return (parse(reply.headers[last]) - parse(reply.headers[first])).total_seconds()
    except (KeyError, TypeError, ValueError):
        return None


def _told_to_wait(reply: BaseHTTPResponse) -> float:
    told = [reply.headers.get("Retry-After", "")]
    if reply.status == 429:
        told += map("".join, _SPENT_QUOTA.findall(reply.headers.get("RateLimit", "")))
        told.append(reply.headers.get("RateLimit-Reset", ""))
    until = seconds_between(reply, "Date", "Retry-After") or 0
    return max([until, *(float(each) for each in told if each.isdecimal())])


def _wants_login(reply: BaseHTTPResponse) -> bool:
    return reply.status in (401, 403) or is_page(reply)


def _login_needed(name: str, host: str | None, status: int, tried: bool) -> AccessError:
    answer = "with a web page" if status == 200 else status
    remedy = (
        "Check its entry in ~/.netrc, and that the account has been granted these files"
        if tried
        else f"If it wants a login, put `machine {host} login ... password ...` in ~/.netrc and "
        "give no other. A service does not read that file: give it a token in 'headers'"
    )
    return AccessError(f"may not read {name}: it leads to {host}, which answers {answer}. {remedy}")


@contextlib.contextmanager
def _translated(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except exceptions.LocationValueError:
        raise UsageError("a URL or a proxy's URL is malformed; check its host and port") from None
    except (exceptions.NewConnectionError, exceptions.ProxyError):
        raise PassingError("no connection could be made") from None
    except (exceptions.TimeoutError, TimeoutError):
        raise objects.timed_out() from None
    except (exceptions.HTTPError, OSError) as error:
        if re.search("CERTIFICATE|X509|PEM|cadata|hostname .* match", str(error)):
            raise objects.untrusted(name) from None
        tls = isinstance(error, exceptions.SSLError) and "EOF" not in str(error)
        raise PassingError("TLS kept failing" if tls else "the connection kept being cut") from None
    except ValueError:
        raise UsageError(f"a credential for {name} has a line break, or is not ASCII") from None
