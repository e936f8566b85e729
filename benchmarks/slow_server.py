"""An HTTP server on loopback that waits before each reply, as a store in another building does.

It is a process of its own. It prints its port, and then for each line of input the bytes that it
has sent since the last. It ends when its input does.
"""

import os
import re
import socket
import sys
import threading
import time
from urllib.parse import unquote

DELAY_SECONDS = 0.03
_RANGE = re.compile(rb"(?i)\r\nrange: *bytes=(\d+)-(\d*)")
_sent: list[int] = []


def main(folder: str) -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    threading.Thread(target=_accept, args=(listener, folder), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for _ in sys.stdin:
        print(sum(_sent.pop() for _ in range(len(_sent))), flush=True)


def _accept(listener: socket.socket, folder: str) -> None:
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0], folder), daemon=True).start()


def _serve(connection: socket.socket, folder: str) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection, connection.makefile("rb") as lines:
        try:
            while request := b"".join(iter(lambda: lines.readline().lstrip(b"\r\n"), b"")):
                time.sleep(DELAY_SECONDS)
                _reply(connection, request, folder)
        except OSError:
            return


def _reply(connection: socket.socket, request: bytes, folder: str) -> None:
    method, target, _ = request.decode().split(" ", 2)
    with open(folder + os.path.normpath("/" + unquote(target)), "rb") as file:
        facts = os.fstat(file.fileno())
        start, stop, head = 0, facts.st_size, "HTTP/1.1 200 OK"
        if wanted := _RANGE.search(request):
            start, stop = int(wanted[1]), min(stop, int(wanted[2] or stop) + 1)
            head = "HTTP/1.1 206 Partial Content\r\n"
            head += f"Content-Range: bytes {start}-{stop - 1}/{facts.st_size}"
        head += f'\r\nETag: "{facts.st_mtime_ns}"\r\nAccept-Ranges: bytes'
        connection.sendall(f"{head}\r\nContent-Length: {stop - start}\r\n\r\n".encode())
        if method == "GET" and start < stop:
            _sent.append(stop - start)
            connection.sendfile(file, start, stop - start)


if __name__ == "__main__":
    main(sys.argv[1])
