"""TASK COUNT URL: calls an A2A agent, and prints the median seconds that the task took."""

import asyncio
import statistics
import sys
import time
import uuid

import httpx  # type: ignore[import-not-found]
from a2a.client import A2ACardResolver, ClientConfig, create_client  # type: ignore[import-not-found]
from a2a.types import Message, Part, Role, SendMessageRequest  # type: ignore[import-not-found]

WARM_UP = 50


async def message(http: httpx.AsyncClient, url: str, count: int) -> list[float]:
    """A blocking SendMessage in one context, until its task is complete."""
    card = await A2ACardResolver(http, url).get_agent_card()
    client, context = await create_client(card, ClientConfig(httpx_client=http, streaming=False)), str(uuid.uuid4())
    times = []
    for _ in range(WARM_UP + count):
        sent = Message(
            message_id=str(uuid.uuid4()), context_id=context, role=Role.ROLE_USER, parts=[Part(text="hello")]
        )
        start = time.perf_counter()
        events = [event async for event in client.send_message(SendMessageRequest(message=sent))]
        times.append(time.perf_counter() - start)
        assert events[-1].task.artifacts[0].parts[0].text == "hello"
    return times[WARM_UP:]


async def handshake(http: httpx.AsyncClient, url: str, count: int) -> list[float]:
    """How much longer a request takes if it has to open a channel. A stream then holds it, so the next must too."""

    async def get_card() -> float:
        start = time.perf_counter()
        (await http.get(f"{url}/.well-known/agent-card.json")).raise_for_status()
        return time.perf_counter() - start

    times, held = [], []
    for number in range(count):
        first, second = await get_card(), await get_card()
        times.append(first - second)
        wait = {"messageId": str(number), "contextId": "held", "role": "ROLE_USER", "parts": [{"text": "wait"}]}
        hold = http.build_request("POST", f"{url}/rest/message:stream", json={"message": wait})
        hold.headers["A2A-Version"] = "1.0"
        held.append((await http.send(hold, stream=True)).raise_for_status())
        await asyncio.sleep(0.02)
    return times


async def main(task: str, count: str, url: str) -> None:
    async with httpx.AsyncClient(timeout=120) as http:
        print(statistics.median(await {"message": message, "handshake": handshake}[task](http, url, int(count))))


asyncio.run(main(*sys.argv[1:]))
