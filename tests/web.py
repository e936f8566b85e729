"""An HTTP server on loopback that serves a folder, and misbehaves on demand.

It ignores signatures, so for reads it also stands in for a store whose buckets are its folders.
"""

import contextlib
import email.utils
import os
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote

os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,127.0.0.2"

KEYS = {"access_key_id": "tester", "secret_access_key": "hush-secret-key"}


class Reply:
    """What a sound server would send. `WebServer.meddle` may change it."""

    def __init__(self, request, folder):
        self.method, self.target, self.asked = request.command, request.path, request.headers
        self.path = unquote(request.path.partition("?")[0])
        self.status, self.headers, self.body = 404, {}, b""
        self.cut_at = None
        """How much of the body is sent before the connection is closed."""
        with contextlib.suppress(OSError), open(f"{folder}{self.path}", "rb") as file:
            self.serve(file)
        self.query = dict(parse_qsl(request.path.partition("?")[2]))
        if "list-type" in self.query:
            self.refuse(200, _listing(Path(f"{folder}{self.path}"), self.query))

    def refuse(self, status, body=b"", **headers):
        self.status, self.body = status, body
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}

    def serve(self, file):
        facts = os.fstat(file.fileno())
        etag = f'"{facts.st_ino:x}-{facts.st_mtime_ns:x}-{facts.st_size:x}"'
        if self.asked.get("If-Match", etag) != etag:
            self.status = 412
            return
        modified = email.utils.formatdate(facts.st_mtime, usegmt=True)
        self.status, self.headers = 200, {"ETag": etag, "Last-Modified": modified}
        start, stop, size = 0, facts.st_size, facts.st_size
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.asked.get("Range", "")):
            start, stop = int(wanted[1]), min(int(wanted[2]) + 1, size)
            self.status = 206 if start < size else 416
            self.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        if self.method == "HEAD":
            self.headers["Content-Length"] = size
        else:
            self.body = os.pread(file.fileno(), max(0, stop - start), start)
            if os.fstat(file.fileno()).st_mtime_ns != facts.st_mtime_ns:
                self.refuse(503)  # A store never sends half of a write.


def _listing(bucket, query):
    """As S3 gives it, on one page."""
    prefix, entries = query.get("prefix", ""), set()
    for key in (str(path.relative_to(bucket)) for path in bucket.rglob("*") if path.is_file()):
        name, slash, _ = key.removeprefix(prefix).partition("/")
        if key.startswith(prefix) and slash and "delimiter" in query:
            entries.add(f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
        elif key.startswith(prefix):
            facts = "<Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
            entries.add(f"<Contents><Key>{key}</Key>{facts}</Contents>")
    return f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        reply = Reply(self, self.server.folder)
        self.server.meddle(reply)
        body = b"" if self.command == "HEAD" else reply.body[: reply.cut_at]
        self.server.log.append((reply.method, reply.target, reply.asked, len(body)))
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = reply.cut_at is not None

    do_HEAD = do_PUT = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder, tls=None, host="127.0.0.1", port=0):
        super().__init__((host, port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.folder, self.url = folder, f"http{'s' * bool(tls)}://{host}:{self.server_port}"
        self.meddle = lambda reply: None
        self.log = []
        """Each request's method, target and headers, and the bytes that it got."""
        self.closing = threading.Event()
        """What a reply that never comes waits for."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def fetches(self):
        return [nbytes for method, _, _, nbytes in self.log if method == "GET"]

    def server_bind(self):
        """Without the lookup of its own name that `HTTPServer` makes."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, request, address):
        """Clients hang up on it all the time."""

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]
