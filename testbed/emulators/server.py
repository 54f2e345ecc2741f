"""What the emulators share: HTTP, one bucket of objects, and faults."""

import abc
import contextlib
import io
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

import pyarrow.fs

BUCKET = "runs"

Self = TypeVar("Self", bound="Emulator")


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    body: bytes


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


class Emulator(abc.ABC):
    """Use as a context manager.

    Attributes:
        intercept: Sees each request first. It may block, and may answer in the server's place.
        latency_s: Added to every request.
        megabytes_per_s: The bandwidth of each connection.
        served: How many requests each HTTP method has had.
        most_at_once: How many of those were in flight together.
    """

    def __init__(self) -> None:
        self.objects: dict[str, bytes] = {}
        self.intercept: Callable[[Request], Response | None] = lambda _: None
        self.latency_s = 0.0
        self.megabytes_per_s = float("inf")
        self.served, self.most_at_once, self._in_flight = Counter[str](), Counter[str](), Counter[str]()
        self._lock = threading.Lock()
        self._server = _Server(self)
        self.endpoint = f"127.0.0.1:{self._server.server_port}"

    def __enter__(self: Self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        return pyarrow.fs.FileSystem.from_uri(self.uri(""))[0]

    @abc.abstractmethod
    def uri(self, key: str) -> str: ...

    @abc.abstractmethod
    def answer(self, request: Request) -> Response: ...

    def copy_in(self, folder: Path, key: str) -> None:
        """Store a folder's files as the clouds' own tools do, with no marker objects."""
        for path in folder.rglob("*"):
            if path.is_file():
                self.objects[f"{key}/{path.relative_to(folder).as_posix()}"] = path.read_bytes()

    def serve(self, request: Request) -> Response:
        with self._lock:
            self.served[request.method] += 1
            self._in_flight[request.method] += 1
            self.most_at_once |= self._in_flight
        try:
            response = self.intercept(request) or self.answer(request)
            size = len(request.body) + (0 if request.method == "HEAD" else len(response.body))
            time.sleep(self.latency_s + size / (self.megabytes_per_s * 1e6))
            return response
        finally:
            with self._lock:
                self._in_flight[request.method] -= 1

    def page(self, prefix: str, delimiter: str, after: str, most: int = 1000) -> tuple[dict[str, int], list[str], str]:
        """Return a listing's sizes by key, its common prefixes, and where the next page begins, if there is one."""
        entries: dict[str, int | None] = {}
        for key, data in self.objects.copy().items():
            if key.startswith(prefix):
                head, found, _ = key[len(prefix) :].partition(delimiter) if delimiter else (key[len(prefix) :], "", "")
                entries[prefix + head + found] = None if found else len(data)
        names = sorted(name for name in entries if name > after)
        sizes = {name: size for name in names[:most] if (size := entries[name]) is not None}
        return sizes, [name for name in names[:most] if name not in sizes], names[most - 1] if names[most:] else ""


def ranged(data: bytes, request: Request, headers: dict[str, str]) -> Response:
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return Response(200, data, headers)
    first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
    return Response(206, data[first : last + 1], {**headers, "Content-Range": f"bytes {first}-{last}/{len(data)}"})


def _unchunked(stream: io.BufferedIOBase) -> bytes:
    chunks = []
    while size := int(stream.readline().partition(b";")[0], 16):
        chunks.append(stream.read(size))
        stream.readline()
    while stream.readline().strip():  # Trailers.
        pass
    return b"".join(chunks)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, emulator: Emulator) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.emulator = emulator


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = _unchunked(self.rfile)
        else:
            body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
            if len(body) < size:
                raise ConnectionResetError
        if "aws-chunked" in self.headers.get("Content-Encoding", ""):
            body = _unchunked(io.BytesIO(body))
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        response = self.server.emulator.serve(Request(self.command, unquote(url.path), query, self.headers, body))
        self.send_response(response.status)
        for name, value in {"Content-Length": str(len(response.body)), **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET
