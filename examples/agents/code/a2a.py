"""Just enough of A2A 1.0 for this example. A stock SDK works as well: neither needs to know of Cloister."""

import json
import os
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class Refused(Exception):
    """The gateway did not let a request go."""


def fetch(url: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", "A2A-Version": "1.0"})
    try:
        with urllib.request.urlopen(request) as response:
            return json.loads(response.read() or "null")
    except urllib.error.HTTPError as error:
        raise Refused(json.load(error).get("denied", {}).get("reason", error.reason)) from None


def message(role: str, data: Any) -> dict[str, Any]:
    return {"message": {"messageId": str(uuid.uuid4()), "role": role, "parts": [{"data": data}]}}


def ask(agent: str, data: Any) -> Any:
    """Sends a message to wherever the agent's card says, and gives the data of its answer."""
    url = fetch(f"{agent}/.well-known/agent-card.json")["supportedInterfaces"][0]["url"]
    answer = fetch(url, {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": message("ROLE_USER", data)})
    return answer["result"]["message"]["parts"][0]["data"]


def serve(name: str, skill: str, answer: Callable[[Any], Any]) -> None:
    port = int(os.environ["PORT"])
    card = {
        "name": name,
        "description": f"An example agent for {skill}.",
        "version": "1.0.0",
        "supportedInterfaces": [
            {"url": f"http://127.0.0.1:{port}/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {"streaming": False},
        "defaultInputModes": ["application/json"],
        "defaultOutputModes": ["application/json"],
        "skills": [{"id": skill, "name": skill, "description": skill, "tags": [skill]}],
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.reply(*((200, card) if self.path == "/.well-known/agent-card.json" else (404, None)))

        def do_POST(self) -> None:
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            result = message("ROLE_AGENT", answer(call["params"]["message"]["parts"][0]["data"]))
            self.reply(200, {"jsonrpc": "2.0", "id": call["id"], "result": result})

        def reply(self, status: int, body: Any) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
