"""A mock of the gateway on loopback, and ways to run Python against it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import unittest
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SDK = Path(__file__).resolve().parent.parent
ROOT = SDK.parents[2]
NEW, OLD = "2026-07-28", "2025-11-25"


def tool(name, description="Does a thing.", **properties):
    return {"name": name, "description": description, "inputSchema": {"type": "object", "properties": properties}}


def text(*texts, **more):
    return {"content": [{"type": "text", "text": each} for each in texts], **more}


@dataclass
class Server:
    """Its tools give back their name and arguments, unless the argument `result` or `error` says what to send."""

    tools: list = field(default_factory=lambda: [tool("echo", result={}, error={})])
    revision: str = NEW
    streams: bool = False
    page: int = 1000
    # Takes the handler and the message, and gives True if it has answered.
    intercept: object = None
    session: str = "first"
    seen: list = field(default_factory=list)
    ports: set = field(default_factory=set)

    def answer(self, message, headers):
        method, params = message.get("method"), message.get("params", {})
        if self.revision == NEW:
            revision = params.get("_meta", {}).get("io.modelcontextprotocol/protocolVersion")
            if (headers["Mcp-Method"], headers["MCP-Protocol-Version"], revision) != (method, NEW, NEW):
                return 400, {"error": {"code": -32020, "message": "mismatch"}}
            if method == "server/discover":
                return 200, {"result": {"supportedVersions": [NEW]}}
        elif method == "initialize":
            return 200, {"result": {"protocolVersion": self.revision}}
        elif headers["Mcp-Session-Id"] != self.session:
            return 404 if headers["Mcp-Session-Id"] else 400, {"error": {"code": -32000, "message": "no session"}}
        if "id" not in message or method is None:
            return 202, None
        if method == "tools/list":
            start = int(params.get("cursor", 0))
            more = {"nextCursor": str(start + self.page)} if start + self.page < len(self.tools) else {}
            return 200, {"result": {"tools": self.tools[start : start + self.page], **more}}
        told = {key: value for key, value in params["arguments"].items() if key in ("result", "error")}
        return 200, told or {"result": text(json.dumps([params["name"], params["arguments"]]))}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        urls = {
            name: {"type": "http", "url": server if isinstance(server, str) else f"{self.server.url}/{name}"}
            for name, server in self.server.servers.items()
        }
        self.send(200, json.dumps({"mcpServers": urls}))

    def do_POST(self):
        server = self.server.servers[self.path.removeprefix("/mcp/")]
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append(message)
        server.ports.add(self.client_address[1])
        if server.intercept and server.intercept(self, message):
            return
        status, answer = server.answer(message, self.headers)
        body = json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}, indent=1) if answer else ""
        session = {"Mcp-Session-Id": server.session} if message.get("method") == "initialize" else {}
        if server.streams and status == 200:
            noise = 'id: 1\r\ndata:\r\n\r\n: comment\rdata: {"method": "notifications/progress"}\n\n'
            event = "".join(f"data: {line}\r\n" for line in body.splitlines()) + "\r\n"
            # Each CR LF is split between two chunks.
            self.stream([noise, *event.replace("\r", "\r\0").split("\0"), ""], session)
        else:
            self.send(status, body, session)

    def send(self, status, body, headers=None):
        self.start(status, {"Content-Type": "application/json", "Content-Length": len(body), **(headers or {})})
        self.wfile.write(body.encode())
        return True

    def stream(self, chunks, headers=None):
        self.start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked", **(headers or {})})
        for chunk in chunks:
            self.wfile.write(f"{len(chunk):x}\r\n{chunk}\r\n".encode())
        return True

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            pass  # The client hangs up on floods.

    def log_message(self, *arguments):
        pass


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(SDK), "PORT": "0"}

    def gateway(self, **servers):
        """Each is a `Server` or a URL."""
        gateway = self.enterContext(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        gateway.servers, gateway.url = servers, f"http://127.0.0.1:{gateway.server_port}/mcp"
        threading.Thread(target=gateway.serve_forever, args=[0.01], daemon=True).start()
        self.addCleanup(gateway.shutdown)
        self.environment["CLOISTER_MCP_URL"] = gateway.url
        return gateway.url

    def down(self):
        """The URL of a port that this test holds and does not listen on."""
        holder = self.enterContext(socket.socket())
        holder.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{holder.getsockname()[1]}/mcp"

    def python(self, *words, status=0):
        command = [sys.executable, "-S", *map(str, words)]
        done = subprocess.run(command, env=self.environment, cwd=self.folder, capture_output=True, timeout=120)
        self.assertEqual(done.returncode, status, done.stderr.decode())
        return (done.stderr if status else done.stdout).decode()

    def listen(self, *words, **environment):
        """Starts a Python program that prints its port, and gives that."""
        command = [sys.executable, "-S", *map(str, words)]
        options = {"env": self.environment | environment, "cwd": self.folder, "stdout": subprocess.PIPE}
        process = self.enterContext(subprocess.Popen(command, **options))
        self.addCleanup(process.kill)
        return int(process.stdout.readline())

    def stock(self):
        folder = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "clients/outside-mcp"
        if not folder.is_dir():
            self.skipTest(f"there is no {folder}; run scripts/fetch-clients")
        return str(folder)
