"""Objects behind plain HTTP."""

import re
import time
from collections.abc import Callable
from typing import Any

from urllib3 import BaseHTTPResponse

from h5prefetch.errors import Error, MissingFileError, RemoteError
from h5prefetch.storage.remote import objects, session
from h5prefetch.storage.remote.objects import Version
from h5prefetch.storage.remote.session import Headers, WebSession

_WHOLE_BYTES = 4 << 20
"""From a server that ignores Range, an object this small is fetched whole for each read."""
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class WebObject:
    """A `RemoteObject`.

    `sign` gives the URL and the private headers for a method, since a signature is for just one.
    """

    def __init__(
        self, web: WebSession, name: str, address: str, sign: Callable[[str], tuple[str, Headers]]
    ) -> None:
        self.address = address
        self._web, self._name, self._sign = web, name, sign
        self._target: str | None = None
        """Where it last redirected to. Ranges go straight there, and `look` never does."""
        self._head_tells = True

    @classmethod
    def at(cls, web: WebSession, name: str, address: str, url: str) -> "WebObject":
        url, login = session.without_login(url)
        return cls(web, name, address, lambda _: (url, session.basic(login) if login else {}))

    def look(self) -> Version:
        version, young = self._web.persist(self._name, self._look)
        if young:
            # Another write within the same second would leave its time as it is.
            time.sleep(1)
            version, _ = self._web.persist(self._name, self._look)
        return version

    def fetch(self, version: Version, start: int, stop: int) -> Any:
        def attempt() -> Any:
            if target := self._target:
                try:
                    return self._fetch(version, start, stop, target)
                except Exception as error:
                    if self._target == target:
                        self._target = None
                    if not isinstance(error, Error):
                        raise
            return self._fetch(version, start, stop, None)

        return self._web.persist(self._name, attempt)

    def _request(self, method: str, public: Headers, target: str | None = None) -> BaseHTTPResponse:
        url, private = self._sign(method)
        reply, last = self._web.request(self._name, method, (url, target or url), private, public)
        if last not in (url, target) and reply.status in (200, 206):
            self._target = last
        return reply

    def _look(self) -> tuple[Version, bool]:
        if self._head_tells:
            reply = self._request("HEAD", {})
            session.discard(reply)
            length = reply.headers.get("Content-Length", "")
            if reply.status == 200 and length.isdecimal() and not _encoding(reply):
                version = _version(reply, int(length))
                if version.size and version.is_strong and not session.is_page(reply):
                    return version, False
        # A URL that is signed for GET refuses HEAD, only a GET's refusal says why, and some servers
        # keep the ETag for it too.
        reply = self._request("GET", {"Range": "bytes=0-0"})
        try:
            version = _version(reply, 0 if reply.status == 416 else self._extent(reply)[2])
        finally:
            session.discard(reply)
        self._head_tells = False
        age = session.seconds_between(reply, "Last-Modified", "Date")
        return version, not version.is_strong and age == 0

    def _fetch(self, version: Version, start: int, stop: int, target: str | None) -> Any:
        conditions = {"Range": f"bytes={start}-{stop - 1}"}
        if version.is_strong:
            conditions["If-Match"] = version.etag
        elif version.modified:
            conditions["If-Unmodified-Since"] = version.modified
        reply = self._request("GET", conditions, target)
        try:
            first, end, size = self._extent(reply)
            # Not every server heeds the conditions.
            if not version.agrees(_version(reply, size)):
                raise objects.replaced(self._name)
            if not first <= start < stop <= end or end - first > max(stop - start, _WHOLE_BYTES):
                raise objects.without_ranges(self._name)
            return self._web.body(reply, end - first)[start - first : stop - first]
        except MissingFileError:
            raise objects.replaced(self._name) from None
        finally:
            session.discard(reply)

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
    return Version(size, reply.headers.get("ETag", ""), reply.headers.get("Last-Modified", ""))


def _encoding(reply: BaseHTTPResponse) -> bool:
    return reply.headers.get("Content-Encoding", "").lower() not in ("", "identity")
