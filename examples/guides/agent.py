"""FILE: a plain agent, which has a model handle the claim in that file with MCP tools. It knows nothing of Cloister."""

import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

KEY = os.environ["OPENAI_API_KEY"]
REVISION = "2025-11-25"


def post(url: str, body: Any, headers: dict[str, str]) -> Any:
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json", **headers})) as reply:
        return json.loads(reply.read() or "null")


def mcp(method: str, **params: Any) -> Any:
    message = {"jsonrpc": "2.0", "method": method, "params": params}
    headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": REVISION}
    if method.startswith("notifications/"):
        return post(os.environ["MCP_URL"], message, headers)
    return post(os.environ["MCP_URL"], {**message, "id": 1}, headers)["result"]


def ask_model(messages: list[Any], tools: list[Any]) -> Any:
    functions = [{"name": t["name"], "description": t["description"], "parameters": t["inputSchema"]} for t in tools]
    body = {
        "model": "scripted",
        "messages": messages,
        "tools": [{"type": "function", "function": f} for f in functions],
    }
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    return post(url, body, {"Authorization": f"Bearer {KEY}"})["choices"][0]["message"]


def main() -> None:
    print("my key is", KEY)
    mcp("initialize", protocolVersion=REVISION, capabilities={}, clientInfo={"name": "claims", "version": "1"})
    mcp("notifications/initialized")
    tools = mcp("tools/list")["tools"]
    messages = [
        {"role": "system", "content": "File this claim."},
        {"role": "user", "content": Path(sys.argv[1]).read_text()},
    ]
    while (message := ask_model(messages, tools)).get("tool_calls"):
        messages.append(message)
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            outcome = mcp("tools/call", name=name, arguments=arguments)["content"][0]["text"]
            print(f"{name}: {outcome}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": outcome})
    print(message["content"])


if __name__ == "__main__":
    main()
