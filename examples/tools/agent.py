"""An agent loop: a model calls the sandbox's MCP tools until it has an answer.

The model is at any OpenAI-compatible endpoint, given by OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import argparse
import json
import os
import sys
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import cloister_tools
from cloister_agent import Denied
from cloister_tools import ServerError, Tool, ToolError

INSTRUCTIONS = (
    "Do the task with the tools. Some values in results are handles, which stand for data that you may not read: "
    "pass them on unchanged where the data belongs. A refusal is final, so go on without that step, and say so."
)
MAX_RESULT_CHARACTERS = 20_000


def offered_tools() -> dict[str, Tool]:
    """By the names that the model knows them by, which may have neither a dot nor more than 64 characters."""
    tools, failures = cloister_tools.list_tools()
    for server, reason in failures.items():
        print(f"Going on without {server}: {reason}", file=sys.stderr)
    offered: dict[str, Tool] = {}
    for number, tool in enumerate(tools):
        name = f"{tool.module}__{tool.function}"
        offered[name if len(name) <= 64 and name not in offered else f"{name[:56]}-{number}"] = tool
    return offered


def ask_model(model: str, messages: list[Any], tools: dict[str, Tool]) -> Any:
    functions = [
        {"name": name, "description": tool.description, "parameters": tool.definition.get("inputSchema", {})}
        for name, tool in tools.items()
    ]
    body = {"model": model, "messages": messages}
    if functions:
        body["tools"] = [{"type": "function", "function": function} for function in functions]
    url = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1").rstrip("/") + "/chat/completions"
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    try:
        with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=300) as reply:
            return json.load(reply)["choices"][0]["message"]
    except HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read(2000).decode(errors='replace')}")
    except (OSError, ValueError, LookupError) as error:
        sys.exit(f"No chat completion came from {url}: {error!r}. Check OPENAI_BASE_URL.")


def perform(request: dict[str, Any], tools: dict[str, Tool]) -> str:
    """Whatever happens goes back to the model as text, so that it can change course."""
    if (tool := tools.get(request["name"])) is None:
        return f"Failed: there is no tool {request['name']}."
    try:
        arguments = json.loads(request.get("arguments") or "{}")
        if not isinstance(arguments, dict):
            return "Failed: the arguments must be a JSON object."
        result = cloister_tools.call(tool.server, tool.name, arguments)
    except Denied as refusal:
        return f"Refused: {refusal}"
    except (ServerError, ToolError, ValueError) as failure:
        return f"Failed: {failure}"
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--model", required=True)
    parser.add_argument("--turns", type=int, default=10, help="how often the model is asked at most")
    options = parser.parse_args()

    tools = offered_tools()
    messages: list[Any] = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": options.task}]
    for _ in range(options.turns):
        messages.append(message := ask_model(options.model, messages, tools))
        if not message.get("tool_calls"):
            return print(message.get("content") or "")
        for call in message["tool_calls"]:
            outcome = perform(call["function"], tools)
            if len(outcome) > MAX_RESULT_CHARACTERS:
                outcome = outcome[:MAX_RESULT_CHARACTERS] + "\n[The rest is cut.]"
            print(f"{call['function']['name']}: {outcome[:500]}", flush=True)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": outcome})
    sys.exit(f"The model had not finished after {options.turns} turns. Allow more with --turns.")


if __name__ == "__main__":
    main()
