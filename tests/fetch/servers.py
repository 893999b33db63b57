"""A release host that misbehaves on request, and a proxy. Both listen on loopback only."""

import base64
import select
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):  # clients hang up on purpose
            super().handle()

    def answer(self, status, body=b"", length=None, **headers):
        """`length` is what to announce: None for the true one, False for none."""
        self.send_response(status)
        if length is not False:
            self.send_header("Content-Length", length or len(body))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_HEAD(self):
        self.do_GET()


class Host(Handler):
    """Serves `server.folder`. Each request for a file takes the next of `server.faults[suffix]`."""

    def do_GET(self):
        file = self.server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        file = file / "index.html" if file.is_dir() else file
        self.start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((file.suffix, self.start))
        if self.headers["Authorization"] != self.server.login:
            self.answer(401)
        elif not file.is_file():
            self.answer(404)
        else:
            self.content = file.read_bytes()
            self.rest, self.status = self.content[self.start :], 206 if self.start else 200
            next(self.server.faults.get(file.suffix, iter(())), serve)(self)


def serve(request):
    kind = "text/html" if request.content.startswith(b"<!") else "application/octet-stream"
    request.answer(request.status, request.rest, Content_Type=kind)


def stall(request):
    request.server.closing.wait(30)


def reset(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    request.connection.close()


def half(request, length=None):
    body = request.rest[: len(request.rest) // 2]
    request.answer(request.status, body, length=len(request.rest) if length is None else length)


def half_without_length(request):
    half(request, length=False)


def half_then_stall(request):
    half(request)
    stall(request)


def trickle(request):
    request.answer(request.status, length=len(request.rest))
    for position in range(min(len(request.rest), 600)):
        request.wfile.write(request.rest[position : position + 1])
        request.server.closing.wait(0.05)


def ignore_range(request):
    request.answer(200, request.content)


def endless(request):
    request.answer(200, length=False)
    for _ in range(1000):
        request.wfile.write(b" " * (1 << 20))


def status(code, **headers):
    return lambda request: request.answer(code, **headers)


def page(length=None):
    return lambda request: request.answer(
        200, b"<html>Please sign in</html>", length, Content_Type="text/html"
    )


class Proxy(Handler):
    """Relays to `server.target`, whatever host is asked for."""

    def do_CONNECT(self):
        self.relay(b"")

    def do_GET(self):
        self.relay(f"GET {urlsplit(self.path).path} HTTP/1.0\r\n\r\n".encode())

    def relay(self, request):
        if self.headers["Proxy-Authorization"] != self.server.login:
            self.answer(407)
            return
        self.server.requests.append(self.path)
        with socket.create_connection(self.server.target) as upstream:
            upstream.sendall(request)
            if not request:
                self.answer(200, length=False)
            other = {self.connection: upstream, upstream: self.connection}
            while ready := select.select(list(other), [], [], 10)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    break
                other[ready[0]].sendall(data)


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # uv opens many connections at once


@contextmanager
def running(handler, tls=None, **attributes):
    server = Server(("127.0.0.1", 0), handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    state = {"url": url, "requests": [], "faults": {}, "login": None, "closing": threading.Event()}
    vars(server).update(state | attributes)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.closing.set()
        server.shutdown()
        server.server_close()
