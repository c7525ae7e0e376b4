"""The stock MCP client: URL TOOL JSON_ARGUMENTS, where `stdio:COMMAND...` may stand for the URL.

It prints {"revision", "tools", "resources", "prompts", "result"}, with "error" for "result" if the call is refused.
"""

import json
import os
import shlex
import sys

import anyio
from mcp import Client, MCPError, StdioServerParameters


async def main(target, *words):
    *more, tool, arguments = words
    if target.startswith("stdio:"):
        command, *rest = shlex.split(target.removeprefix("stdio:")) + more
        target = StdioServerParameters(command=command, args=rest, env=dict(os.environ))
    async with Client(target) as client:
        offers = client.server_capabilities
        seen = {
            "revision": client.protocol_version,
            "tools": [each.name for each in (await client.list_tools()).tools],
            "resources": [each.uri for each in (await client.list_resources()).resources] if offers.resources else [],
            "prompts": [each.name for each in (await client.list_prompts()).prompts] if offers.prompts else [],
        }
        try:
            result = await client.call_tool(tool, json.loads(arguments))
            seen["result"] = result.model_dump(mode="json", by_alias=True, exclude_none=True)
        except MCPError as refusal:
            seen["error"] = refusal.error.model_dump(mode="json", exclude_none=True)
    print(json.dumps(seen))


anyio.run(main, *sys.argv[1:])
