"""An a2a-sdk 0.3 agent on $PORT, over JSON-RPC. It behaves as a2a_server.py does, but sends no push notifications."""

import asyncio
import os
import socket

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Part, TextPart
from a2a.utils import new_task


def parts(text):
    return [Part(root=TextPart(text=text))]


class Echo(AgentExecutor):
    async def execute(self, context, event_queue):
        if context.current_task is None:
            await event_queue.enqueue_event(new_task(context.message))
        task, text = TaskUpdater(event_queue, context.task_id, context.context_id), context.get_user_input()
        await task.start_work()
        if text == "ask":
            return await task.requires_input(task.new_agent_message(parts("What shall I echo?")), final=True)
        if text == "wait":
            await asyncio.Event().wait()
        await task.start_work(task.new_agent_message(parts("Nearly there.")))
        await task.add_artifact(parts(text), name="echo")
        await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


listener = socket.create_server(("127.0.0.1", int(os.environ.get("PORT", 8000))))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
port = listener.getsockname()[1]
flow = {"tokenUrl": "https://login.example/token", "scopes": {"echo": "To be echoed."}}
card = AgentCard(
    name="Echo Agent",
    description="Répète what it is told.",
    version="0.3.0",
    url=f"http://127.0.0.1:{port}/",
    capabilities={"streaming": True, "stateTransitionHistory": False},
    security_schemes={"login": {"type": "oauth2", "flows": {"clientCredentials": flow, "password": flow}}},
    security=[{"login": ["echo"]}],
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[{"id": "echo", "name": "Echo", "description": "Says it back.", "tags": []}],
)
app = A2AStarletteApplication(card, DefaultRequestHandler(Echo(), InMemoryTaskStore())).build()
print(port, flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
