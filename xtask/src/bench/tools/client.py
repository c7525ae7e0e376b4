"""COUNT URL: calls an MCP server's `add`, and prints the median seconds of a call."""

import asyncio
import statistics
import sys
import time

from mcp import Client  # type: ignore[import-not-found]

WARM_UP = 50


async def main(count: str, url: str) -> None:
    times = []
    async with Client(url) as client:
        for number in range(WARM_UP + int(count)):
            start = time.perf_counter()
            result = await client.call_tool("add", {"a": number, "b": 1})
            times.append(time.perf_counter() - start)
            assert result.structured_content == {"sum": number + 1}
    print(statistics.median(times[WARM_UP:]))


asyncio.run(main(*sys.argv[1:]))
