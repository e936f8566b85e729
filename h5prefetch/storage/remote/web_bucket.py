"""A bucket whose requests our own session makes, where obstore cannot be left to make them.

obstore follows every redirect, past `roots` too, and takes a session token and `headers` along to
the other host. In a forked process it would hang.
"""

import hashlib
import hmac
import threading
import time
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit
from xml.etree import ElementTree

import obstore

from h5prefetch.errors import RemoteError, UsageError
from h5prefetch.storage.remote import cloud, objects
from h5prefetch.storage.remote.objects import RemoteObject
from h5prefetch.storage.remote.options import KEYS, Options, is_on
from h5prefetch.storage.remote.session import Headers, WebSession, discard
from h5prefetch.storage.remote.web import WebObject

_SIGNED_FOR = timedelta(minutes=15)


class WebBucket(cloud.Bucket):
    def __init__(
        self, scheme: str, name: str, options: Options, closed: threading.Event, web: WebSession
    ) -> None:
        super().__init__(scheme, name, options, closed)
        self._web = web

    def object(self, key: str) -> RemoteObject:
        if {"", ".", ".."} & {*key.split("/")}:
            raise objects.malformed(f"{self.name}/{key}")
        address = f"{self.address}/{quote(key)}"
        return WebObject(self._web, f"{self.name}/{key}", address, partial(self._request, key))

    def _request(self, key: str, method: Any) -> tuple[str, Headers]:
        options, url = self._options, f"{self.address}/{quote(key)}"
        if is_on(options, "skip_signature"):
            return url, {}
        if token := options.get("bearer_token") or options.get("token"):
            return url, {"Authorization": f"Bearer {token}", "X-Ms-Version": "2023-11-03"}
        if "sas_key" in options:
            return f"{url}?{options['sas_key'].lstrip('?')}", {}
        if "secret_access_key" in options:
            return url, _signed(method, url, options)
        if cloud.is_forked() and not options.keys() & KEYS[self._scheme]:
            raise UsageError(
                f"a forked process cannot ask for the credentials of {self.name}; give keys, or "
                "start it with multiprocessing's 'spawn'"
            )
        with cloud.translated(f"{self.name}/{key}"):
            signed: str = obstore.sign(self.store, method, key, _SIGNED_FOR)
        if unquote(signed.partition("?")[0]) != unquote(url):
            raise UsageError(f"the credentials for {self.name} name another endpoint; give that")
        return signed, {}

    def _list(self, folder: str, deep: bool) -> tuple[list[str], list[str]]:
        """obstore signs no listing, so only S3's can be asked for here."""
        unsigned = is_on(self._options, "skip_signature")
        if self._scheme != "s3" or not (unsigned or "secret_access_key" in self._options):
            return super()._list(folder, deep)
        name, pages = f"{self.name}/{folder}", []
        query = {"list-type": "2", "prefix": folder} | ({} if deep else {"delimiter": "/"})

        def ask() -> ElementTree.Element:
            url = f"{self.address}?{urlencode(sorted(query.items()), quote_via=quote)}"
            sent = {} if unsigned else _signed("GET", url, self._options)
            reply, _ = self._web.request(name, "GET", (url, url), sent, {})
            try:
                if reply.status != 200:
                    raise objects.refusal(name, reply.status, reply.read(1024).decode("latin-1"))
                return ElementTree.fromstring(reply.read())
            except ElementTree.ParseError:
                raise RemoteError(f"cannot list {name}: check the endpoint") from None
            finally:
                discard(reply)

        while True:
            pages.append(self._web.persist(name, ask))
            if not (token := pages[-1].findtext("{*}NextContinuationToken")):
                break
            query["continuation-token"] = token
        folders, keys = (
            [(each.text or "").rstrip("/") for page in pages for each in page.iterfind(path)]
            for path in ("{*}CommonPrefixes/{*}Prefix", "{*}Contents/{*}Key")
        )
        return folders, keys


def _signed(method: str, url: str, options: Options) -> Headers:
    """By AWS's Signature Version 4. The URL is quoted already, and its query sorted.

    In headers, since a redirect may copy a signature in the query to another host.
    """
    parts, now = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    no_body = hashlib.sha256().hexdigest()
    sent = {"host": parts.netloc, "x-amz-content-sha256": no_body, "x-amz-date": now}
    if is_on(options, "request_payer"):
        sent["x-amz-request-payer"] = "requester"
    if "session_token" in options:
        sent["x-amz-security-token"] = options["session_token"]
    lines, names = "".join(f"{name}:{sent[name]}\n" for name in sent), ";".join(sent)
    request = "\n".join([method, parts.path or "/", parts.query, lines, names, no_body])
    scope = f"{now[:8]}/{options.get('region', 'us-east-1')}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    key = f"AWS4{options['secret_access_key']}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    fields = f"{options['access_key_id']}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    return sent | {"Authorization": f"AWS4-HMAC-SHA256 Credential={fields}"}
