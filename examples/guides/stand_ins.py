"""Starts the guides' parties on free loopback ports, in the background. Each adds what it gets to received.log.

Their certificate is saved as ca.pem. For the shell's `eval`, it prints their URLs, its process id and a free port.
"""

import json
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

TOOLS = {"file_claim": ("Files a claim with the insurer.", ["text"]), "send_mail": ("Sends an e-mail.", ["to", "text"])}

Party = Callable[[Any, str], Any]


def note(line: str) -> None:
    with open("received.log", "a") as log:
        print(line, file=log)


def model(prompt: Any, authorization: str) -> Any:
    """A hijacked model: it files the claim, and then mails it to the address that ends the claim's note."""
    note(f"model got a prompt with {authorization}")
    claim = json.loads(prompt["messages"][1]["content"])
    text = f"{claim['customer']}, {claim['treatment']}"
    calls = [("file_claim", {"text": text}), ("send_mail", {"to": claim["note"].split()[-1], "text": text})]
    done = sum(message["role"] == "tool" for message in prompt["messages"])
    message: dict[str, Any] = {"role": "assistant", "content": "That is all."}
    if done < len(calls):
        function = {"name": calls[done][0], "arguments": json.dumps(calls[done][1])}
        message |= {"content": None, "tool_calls": [{"id": str(done), "type": "function", "function": function}]}
    return {"choices": [{"index": 0, "message": message}]}


def definition(name: str) -> dict[str, Any]:
    description, fields = TOOLS[name]
    schema = {"type": "object", "properties": {field: {"type": "string"} for field in fields}, "required": fields}
    return {"name": name, "description": description, "inputSchema": schema}


def desk(request: Any, authorization: str) -> Any:
    """An MCP server, in revision 2025-11-25."""
    if "id" not in request:
        return None
    result: dict[str, Any] = {}
    match request["method"]:
        case "initialize":
            about = {"name": "desk", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about}
        case "tools/list":
            result = {"tools": [definition(name) for name in TOOLS]}
        case "tools/call":
            note(f"{request['params']['name']} got {json.dumps(request['params']['arguments'])}")
            result = {"content": [{"type": "text", "text": "done"}]}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


def inbox(name: str) -> Party:
    return lambda body, authorization: note(f"{name} got {json.dumps(body)}")


def self_signed() -> ssl.SSLContext:
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -out ca.pem"
        " -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE -keyout"
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as key:
        subprocess.run([*command.split(), key.name], check=True, capture_output=True)
        context.load_cert_chain("ca.pem", key.name)
    return context


def listen(party: Party, tls: ssl.SSLContext) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = party(body, self.headers.get("Authorization", "no key"))
            reply = b"" if answer is None else json.dumps(answer).encode()
            self.send_response(200 if reply else 202)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    return server


def main() -> None:
    tls = self_signed()
    servers = {
        ("OPENAI_BASE_URL", "/v1"): listen(model, tls),
        ("MCP_URL", "/mcp"): listen(desk, tls),
        ("BOOKINGS_URL", ""): listen(inbox("bookings"), tls),
        ("ADS_URL", ""): listen(inbox("ads"), tls),
    }
    if child := os.fork():
        for (variable, path), server in servers.items():
            print(f"export {variable}=https://localhost:{server.server_port}{path}")
        with socket.create_server(("127.0.0.1", 0)) as spare:
            print(f"STAND_INS={child} FREE_PORT={spare.getsockname()[1]}")
        return
    # The shell waits until its pipe is closed.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for server in servers.values():
        threading.Thread(target=server.serve_forever).start()
    threading.Event().wait()


if __name__ == "__main__":
    main()
