"""The MCP tools of this sandbox, as Python modules or behind two MCP tools."""

import argparse
import json
import os
import sys
from pathlib import Path

from cloister_agent import Denied

from . import catalog, modules, service
from .errors import ServerError


def pins() -> None:
    entries = {
        name: {"error": str(listing)} if isinstance(listing, Exception) else {"tools": listing}
        for name, listing in catalog.survey().items()
    }
    print(json.dumps({"servers": entries}))


def write(folder: Path) -> None:
    for server, reason in modules.write(folder).items():
        print(f"Left out {server}: {reason}", file=sys.stderr)
    print(folder / modules.PACKAGE)


def main() -> None:
    parser = argparse.ArgumentParser("python3 -m cloister_tools", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    writing = commands.add_parser("write", help="write the modules as files under DIR/tools")
    writing.add_argument("folder", metavar="DIR", nargs="?", type=Path, default=Path())
    commands.add_parser("pins", help="print every server's tool definitions as JSON")
    commands.add_parser("serve", help="offer search and execute over HTTP on 127.0.0.1:$PORT")
    arguments = parser.parse_args()
    try:
        if arguments.command == "write":
            write(arguments.folder)
        elif arguments.command == "pins":
            pins()
        elif (port := os.environ.get("PORT", "")).isdecimal() and int(port) < 65536:
            service.serve(int(port))
        else:
            parser.error("set PORT to the port to listen on, or to 0 for a free one")
    except (Denied, ServerError, OSError) as failure:
        sys.exit(f"error: {failure}")


if __name__ == "__main__":
    main()
