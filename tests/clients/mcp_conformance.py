"""URL: runs MCP's conformance suite against a server, in both revisions, and prints each check's status."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SUITE = ["bin/node", "node_modules/@modelcontextprotocol/conformance/dist/index.js", "server", "--suite", "all"]

for revision in "2026-07-28", "2025-11-25":
    with tempfile.TemporaryDirectory() as folder:
        options = ["--url", sys.argv[1], "--spec-version", revision, "-o", folder]
        # It fails wherever the server lacks one of its fixtures.
        subprocess.run(SUITE + options, env={**os.environ, "LD_LIBRARY_PATH": "lib"}, capture_output=True, check=False)
        for file in sorted(Path(folder).glob("*/checks.json")):
            for check in json.loads(file.read_text()):
                print(revision, check["id"], check["status"])
