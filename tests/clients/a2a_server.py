"""An a2a-sdk 1.x agent on $PORT, over JSON-RPC and REST, in 1.0 and 0.3. It prints its port once it listens.

It streams two updates and an artifact that holds the text it was sent. To "ask" it answers with a question, and
after "wait" it works until it is cancelled.
"""

import asyncio
import os
import socket

import httpx
import uvicorn
from a2a.helpers.proto_helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from a2a.types import AgentCard, Part
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette


class Echo(AgentExecutor):
    async def execute(self, context, event_queue):
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task, text = TaskUpdater(event_queue, context.task_id, context.context_id), context.get_user_input()
        await task.start_work()
        if text == "ask":
            return await task.requires_input(task.new_agent_message([Part(text="What shall I echo?")]))
        if text == "wait":
            await asyncio.Event().wait()
        await task.start_work(task.new_agent_message([Part(text="Nearly there.")]))
        await task.add_artifact([Part(text=text)], name="echo")
        await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


listener = socket.create_server(("127.0.0.1", int(os.environ.get("PORT", 8000))))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
port = listener.getsockname()[1]
# The accent, the empty list and the security scheme are what the SDKs sign in different ways.
description = {
    "name": "Echo Agent",
    "description": "Répète what it is told.",
    "version": "1.0.0",
    "supportedInterfaces": [
        {"url": f"http://127.0.0.1:{port}{path}", "protocolBinding": binding, "protocolVersion": version}
        for version in ("1.0", "0.3")
        for binding, path in (("JSONRPC", "/rpc"), ("HTTP+JSON", "/rest"))
    ],
    "capabilities": {"streaming": True, "pushNotifications": True},
    "securitySchemes": {"key": {"apiKeySecurityScheme": {"location": "header", "name": "X-Key"}}},
    "securityRequirements": [{"schemes": {"key": {"list": []}}}],
    "defaultInputModes": ["text/plain"],
    "defaultOutputModes": ["text/plain"],
    "skills": [{"id": "echo", "name": "Echo", "description": "Says it back.", "tags": ["test"]}],
}
card, webhooks = ParseDict(description, AgentCard()), InMemoryPushNotificationConfigStore()
sender = BasePushNotificationSender(httpx.AsyncClient(), webhooks)
handler = DefaultRequestHandler(Echo(), InMemoryTaskStore(), card, push_config_store=webhooks, push_sender=sender)
routes = [
    *create_agent_card_routes(card),
    *create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=True),
    *create_rest_routes(handler, path_prefix="/rest", enable_v0_3_compat=True),
]
print(port, flush=True)
uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_level="warning")).run([listener])
