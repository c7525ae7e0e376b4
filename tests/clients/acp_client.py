"""URL TEXT: with acp-sdk, runs the first agent at URL in each mode, and cancels one run and resumes another."""

import asyncio
import json
import sys
import uuid

from acp_sdk.client import Client
from acp_sdk.models import ACPError, Message, MessageAwaitResume, MessagePart


def summary(run):
    return [run.status.value, "".join(part.content for message in run.output for part in message.parts)]


async def main(url, text):
    async with Client(base_url=url, timeout=180) as client:
        await client.ping()
        [name] = [agent.name async for agent in client.agents()]
        seen = {"agent": (await client.agent(name=name)).name}
        seen["sync"] = summary(await client.run_sync(text, agent=name))

        events = [event async for event in client.run_stream(text, agent=name)]
        seen["events"], seen["stream"] = [event.type for event in events], summary(events[-1].run)

        run = await client.run_async(text, agent=name)
        while not run.status.is_terminal:
            await asyncio.sleep(0.05)
            run = await client.run_status(run_id=run.run_id)
        seen["async"] = summary(run)

        run = await client.run_async("wait", agent=name)
        seen["cancelled"] = summary(await client.run_cancel(run_id=run.run_id))

        answer = MessageAwaitResume(message=Message(parts=[MessagePart(content=text)]))
        async with client.session() as session:
            first, second = [await session.run_sync("ask", agent=name) for _ in range(2)]
            seen["asked"] = [first.status.value, str(first.await_request.message)]
            seen["one_session"] = first.session_id is not None and first.session_id == second.session_id
            seen["resumed"] = summary(await session.run_resume_sync(answer, run_id=first.run_id))
            events = [event async for event in session.run_resume_stream(answer, run_id=second.run_id)]
            seen["resumed_stream"] = summary(events[-1].run)

        try:
            await client.run_status(run_id=uuid.uuid4())
        except ACPError as refusal:
            seen["unknown_run"] = refusal.error.code
    print(json.dumps(seen))


asyncio.run(main(*sys.argv[1:]))
