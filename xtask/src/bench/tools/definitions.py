"""Counts the tokens that a model reads and writes to find and use three tools among 500, with and without Code Mode.

The tools are made from a seed and served on loopback. The searches and the code go through the real `search` and
`execute`. No model takes part: the queries and the code are fixed below. It needs `tokenizers` 1.0.
"""

import argparse
import importlib
import json
import os
import random
import statistics
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[4] / "sdk/python/agent"))

from cloister_tools.offer import Offer

TASK = "Of 200 open support tickets, tell the team's chat channel which customers have an urgent one."
QUERIES = {
    "helpdesk.list_tickets": "which support tickets are still open",
    "crm.get_customer": "look up a customer's details by their id",
    "chat.create_message": "post a message to the team's channel",
}
CODE = """\
from tools import chat, crm, helpdesk
tickets = helpdesk.list_tickets(status="open")["items"]
urgent = {t["customer_id"] for t in tickets if t["priority"] == "urgent"}
names = sorted(crm.get_customer(id=i)["name"] for i in urgent)
print(chat.create_message(channel_id="team", text="Urgent tickets from: " + ", ".join(names)))
"""

# The bytes of compact JSON in each definition of server-everything and server-filesystem 2026.8.31 and
# mcp-server-time 2026.10.19. Each generated tool is filled up to one of these. 17 of the 29 have an output schema.
REFERENCE_BYTES = [346, 385, 393, 393, 406, 455, 520, 556, 589, 677, 681, 713, 770, 783, 793]
REFERENCE_BYTES += [798, 848, 850, 901, 923, 931, 946, 988, 1021, 1071, 1139, 1140, 1255, 1262]
SHARE_WITH_OUTPUT = 17 / 29

# 25 servers of four things, with five tools for each. Several have tickets, customers or messages, to mislead a search.
SERVERS = {
    "analytics": ("product analytics", "event funnel cohort dashboard"),
    "billing": ("billing", "customer invoice subscription refund"),
    "calendar": ("calendar", "event attendee room reminder"),
    "chat": ("team chat", "message channel reaction member"),
    "cloud": ("cloud hosting", "instance volume network snapshot"),
    "code": ("source control", "repository branch issue review"),
    "contracts": ("contract signing", "envelope signer template clause"),
    "crm": ("sales", "customer lead deal note"),
    "database": ("database", "table column backup role"),
    "drive": ("file storage", "file folder permission revision"),
    "expenses": ("expense", "receipt report card budget"),
    "helpdesk": ("support desk", "ticket comment agent macro"),
    "hiring": ("recruiting", "candidate job interview offer"),
    "mail": ("e-mail", "message draft label contact"),
    "marketing": ("marketing", "campaign audience form channel"),
    "monitoring": ("monitoring", "alert incident metric schedule"),
    "people": ("human resources", "employee team absence payslip"),
    "pipelines": ("continuous integration", "build artifact runner secret"),
    "projects": ("project planning", "task sprint milestone comment"),
    "shipping": ("shipping", "shipment carrier pickup label"),
    "shop": ("online shop", "order product customer discount"),
    "sms": ("text messaging", "message number call recording"),
    "travel": ("travel booking", "ticket trip hotel traveller"),
    "warehouse": ("warehouse", "item supplier location transfer"),
    "wiki": ("knowledge base", "page space attachment comment"),
}
FIELDS = {"ticket": "subject customer_id priority", "customer": "name email", "message": "channel_id text"}
OPENINGS = {
    "list": "List the {thing}s in the {domain} system, optionally filtered by status.",
    "get": "Retrieve a single {thing} from the {domain} system by its ID.",
    "create": "Create a new {thing} in the {domain} system.",
    "update": "Update an existing {thing} in the {domain} system.",
    "delete": "Permanently delete a {thing} from the {domain} system.",
}
SENTENCES = [
    "Use this tool when the user refers to a {thing} and you need its current state.",
    "Requires access to the workspace that owns the {thing}.",
    "Returns a detailed error message if the {thing} cannot be accessed.",
    "Timestamps are in ISO 8601 format and in UTC unless a time zone is given.",
    "Requests are rate limited, so avoid calling this repeatedly for the same {thing}.",
    "Archived {thing}s are ignored unless they are explicitly included.",
    "Every call is recorded in the audit log of the account.",
]
OPTIONS: dict[str, dict[str, Any]] = {
    "workspace": {"type": "string", "description": "Workspace to act in; defaults to that of the signed-in user"},
    "fields": {"type": "array", "items": {"type": "string"}, "description": "Only return these fields"},
    "include_archived": {"type": "boolean", "default": False, "description": "Whether to include archived records"},
    "time_zone": {"type": "string", "description": "IANA time zone for the dates in the response"},
    "format": {"type": "string", "enum": ["compact", "full"], "description": "How much detail to return"},
    "timeout": {"type": "number", "minimum": 1, "description": "Seconds to wait before giving up"},
}
STATUS = {"type": "string", "enum": ["open", "closed"], "description": "Only return records with this status"}


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def record_schema(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def make_tool(verb: str, thing: str, domain: str, chance: random.Random) -> dict[str, Any]:
    own = FIELDS.get(thing, "name").split()
    required = {"list": [], "create": own}.get(verb, ["id"])
    properties: dict[str, Any] = {
        name: {"type": "string", "description": f"The {name.replace('_', ' ')} of the {thing}"}
        for name in required + own * (verb == "update")
    }
    if verb == "list":
        properties["status"] = STATUS
    name = f"{verb}_{thing}{'s' * (verb == 'list')}"
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#"}
    tool: dict[str, Any] = {
        "name": name,
        "title": name.replace("_", " ").title(),
        "description": OPENINGS[verb].format(thing=thing, domain=domain),
        "inputSchema": dialect | record_schema(properties, required),
        "annotations": {"readOnlyHint": verb in ("list", "get"), "openWorldHint": False},
    }
    size = chance.choice(REFERENCE_BYTES)
    # It goes to the larger ones, which have room for it.
    if size >= sorted(REFERENCE_BYTES)[round(len(REFERENCE_BYTES) * (1 - SHARE_WITH_OUTPUT))]:
        record = record_schema({field: {"type": "string"} for field in ["id", *own]}, ["id", *own])
        listing = record_schema({"items": {"type": "array", "items": record}}, ["items"])
        tool["outputSchema"] = dialect | (listing if verb == "list" else record)
    for extra in chance.sample([*SENTENCES, *OPTIONS], len(SENTENCES) + len(OPTIONS)):
        growth = len(compact({extra: OPTIONS[extra]}) if extra in OPTIONS else extra)
        if len(compact(tool)) + growth / 2 > size:
            break
        if extra in OPTIONS:
            properties[extra] = OPTIONS[extra]
        else:
            tool["description"] += " " + extra.format(thing=thing)
    return tool


class Gateway(ThreadingHTTPServer):
    """Lists every tool, performs the task's three, and keeps the text of their results."""

    # A search connects for all of the servers at once.
    request_queue_size = 128

    def __init__(self, seed: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.results: list[str] = []
        chance = random.Random(seed)
        self.tools = {
            server: [make_tool(verb, thing, domain, chance) for thing in things.split() for verb in OPENINGS]
            for server, (domain, things) in SERVERS.items()
        }
        subjects = ["My parcel is late", "I was charged twice", "Cannot sign in since Monday", "Wrong size delivered"]
        self.tickets = [
            {
                "id": f"T-{1000 + number}",
                "subject": chance.choice(subjects),
                "customer_id": f"C-{chance.randrange(1000, 9999)}",
                "priority": "urgent" if number % 20 == 0 else "normal",
            }
            for number in range(200)
        ]

    def perform(self, path: str, arguments: dict[str, Any]) -> dict[str, Any]:
        number = arguments.get("id")
        values = {
            "helpdesk.list_tickets": {"items": self.tickets},
            "crm.get_customer": {"id": number, "name": f"Customer {number}", "email": f"{number}@example.com"},
            "chat.create_message": {"id": "M-1", **arguments},
        }
        self.results.append(compact(values[path]))
        return {"content": [{"type": "text", "text": self.results[-1]}]}


class Handler(BaseHTTPRequestHandler):
    server: Gateway

    def do_GET(self) -> None:
        self.reply({"mcpServers": {name: {"type": "http", "url": f"{self.server.url}/{name}"} for name in SERVERS}})

    def do_POST(self) -> None:
        request, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.path[1:]
        if request["method"] == "tools/call":
            result = self.server.perform(f"{server}.{request['params']['name']}", request["params"]["arguments"])
        elif request["method"] == "tools/list":
            result = {"tools": self.server.tools[server]}
        else:
            result = {"supportedVersions": ["2026-07-28"]}
        self.reply({"jsonrpc": "2.0", "id": request["id"], "result": result})

    def reply(self, message: object) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(compact(message).encode())

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


def ask(offer: Offer, method: str, params: dict[str, Any]) -> Any:
    response = offer.answer({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
    if not response or "error" in response or response["result"].get("isError"):
        sys.exit(f"{method} failed for {params}: {response}")
    return response["result"]


def use(offer: Offer, tool: str, **arguments: str) -> tuple[str, str]:
    """What the model writes, and what it then reads."""
    call = {"name": tool, "arguments": arguments}
    return compact(call), ask(offer, "tools/call", call)["content"][0]["text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face model")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    try:
        # By name, so that checking this file's types does not need the package.
        tokenizer = importlib.import_module("tokenizers").Tokenizer.from_pretrained(options.tokenizer).compile()
    except ImportError:
        sys.exit("The package tokenizers is missing. Install it with: pip install tokenizers==1.0.0")

    def tokens(*texts: str) -> int:
        return sum(len(tokenizer.encode(text).ids) for text in texts)

    gateway, offer = Gateway(options.seed), Offer()
    threading.Thread(target=gateway.serve_forever, daemon=True).start()
    os.environ["CLOISTER_MCP_URL"] = gateway.url

    searches = [use(offer, "search", query=query) for query in QUERIES.values()]
    ranks = {}
    for (path, query), (_, found) in zip(QUERIES.items(), searches, strict=True):
        if path not in (paths := [line.partition(":")[0] for line in found.splitlines()]):
            sys.exit(f"The search for {query!r} missed {path}. It gave:\n{found}")
        ranks[path] = paths.index(path) + 1
    reading = use(offer, "search", query=" ".join(QUERIES), detail="definitions")
    code, printed = use(offer, "execute", code=CODE)

    parts = {
        "two_tools": tokens(compact(ask(offer, "tools/list", {})["tools"])),
        "searches": tokens(*(text for search in searches for text in search)),
        "three_definitions": tokens(*reading),
        "code": tokens(code),
    }
    tools = [tool for listed in gateway.tools.values() for tool in listed]
    every_definition = tokens(*map(compact, gateway.tools.values()))
    # Some clients show a model no more of a definition than this.
    trimmed = tokens(compact([{key: tool[key] for key in ("name", "description", "inputSchema")} for tool in tools]))
    code_mode, every_result = sum(parts.values()), tokens(*gateway.results)
    report = {
        "tokenizer": options.tokenizer,
        "tools": len(tools),
        "mean_bytes": round(statistics.mean(len(compact(tool)) for tool in tools)),
        "reference_mean_bytes": round(statistics.mean(REFERENCE_BYTES)),
        "ranks": ranks,
        "definitions": {
            "code_mode": code_mode,
            "baseline": every_definition,
            "ratio": round(code_mode / every_definition, 5),
            "parts": parts,
            "trimmed_baseline": trimmed,
            "trimmed_ratio": round(code_mode / trimmed, 5),
        },
        "results": {
            "task": TASK,
            "calls": len(gateway.results),
            "code_mode": tokens(printed),
            "baseline": every_result,
            "ratio": round(tokens(printed) / every_result, 5),
        },
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
