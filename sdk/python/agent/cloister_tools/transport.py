"""Streamable HTTP: connections that stay open, and replies that come as JSON or as server-sent events."""

import http.client
import json
import os
import re
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from .errors import ServerError

MAX_REPLY_BYTES = 64 << 20
# A stream should end with its response. One that does not is not worth waiting for.
_LINGER_SECONDS = 0.05
_LINE_END = re.compile(rb"\r\n|\r|\n")


class Reply:
    def __init__(self, url: str, response: http.client.HTTPResponse, stream: socket.socket, deadline: float) -> None:
        self.status, self.headers = response.status, response.headers
        self._url, self._response, self._stream, self._deadline = url, response, stream, deadline

    def messages(self) -> Iterator[Any]:
        """Each JSON value, as soon as it is whole. A failure's body that is not JSON comes as text."""
        streamed = self.headers.get_content_type() == "text/event-stream"
        for body in self._events() if streamed else [b"".join(self._chunks())]:
            if body.strip():
                yield self._parse(body)

    def finish(self) -> bool:
        """Whether the connection can take another request."""
        self._deadline = min(self._deadline, time.monotonic() + _LINGER_SECONDS)
        with suppress(OSError, http.client.HTTPException, ServerError):
            if not self._response.will_close:
                for _ in self._chunks():
                    pass
                return True
        return False

    def _parse(self, body: bytes) -> Any:
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            if self.status >= 300:
                return body.decode(errors="replace")
            raise ServerError(f"{self._url} sent {body[:80]!r}, which is not JSON. Is it an MCP server?") from None

    def _chunks(self) -> Iterator[bytes]:
        size = 0
        while not self._response.isclosed():
            if (seconds := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._stream.settimeout(seconds)
            if not (chunk := self._response.read1(1 << 16)):
                return
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise ServerError(f"{self._url} sent more than {MAX_REPLY_BYTES} bytes. Ask it for less at a time.")
            yield chunk

    def _lines(self) -> Iterator[bytes]:
        pieces: list[bytes] = []
        after_return = False
        for chunk in self._chunks():
            # CR LF is one ending, even when it is split between two chunks.
            *ended, rest = _LINE_END.split(chunk.removeprefix(b"\n") if after_return else chunk)
            after_return = chunk.endswith(b"\r")
            for piece in ended:
                yield b"".join([*pieces, piece])
                pieces = []
            pieces.append(rest)

    def _events(self) -> Iterator[bytes]:
        data: list[bytes] = []
        for line in self._lines():
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif not line:
                yield b"\n".join(data)
                data = []


class Endpoint:
    """One URL. Threads may share it, since each request has a connection to itself."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._idle: list[http.client.HTTPConnection] = []
        self._process = os.getpid()

    @contextmanager
    def exchange(self, message: object, headers: dict[str, str], seconds: float) -> Iterator[Reply]:
        """Posts the message, or makes a GET for None. Nothing is sent twice, since a tool may have acted on it."""
        body = None if message is None else json.dumps(message, allow_nan=False).encode()
        headers = {"Accept": "application/json, text/event-stream", **headers}
        if body:
            headers["Content-Type"] = "application/json"
        deadline = time.monotonic() + seconds
        connection, reusable = self._connection(seconds), False
        try:
            connection.request("POST" if body else "GET", urlsplit(self.url).path, body, headers)
            stream = connection.sock
            with connection.getresponse() as response:
                reply = Reply(self.url, response, stream, deadline)
                yield reply
                reusable = reply.finish()
        except TimeoutError:
            raise ServerError(f"{self.url} did not answer within {seconds:g} s. Check that it is running.") from None
        except (OSError, http.client.HTTPException) as failure:
            raise ServerError(f"The connection to {self.url} failed: {failure!r}. Check that it is running.") from None
        finally:
            if reusable:
                self._idle.append(connection)
            else:
                connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _connection(self, seconds: float) -> http.client.HTTPConnection:
        if self._process != os.getpid():
            # After a fork, the parent still uses these.
            self.close()
            self._process = os.getpid()
        with suppress(IndexError):
            while True:
                connection = self._idle.pop()
                poll = select.poll()
                poll.register(connection.sock, select.POLLIN)
                # All that an idle connection can have to read is its end.
                if not poll.poll(0):
                    connection.sock.settimeout(seconds)
                    return connection
                connection.close()
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=seconds)
