"""URL TEXT [JSONRPC | HTTP+JSON]: with a2a-sdk 1.x, checks an agent's card, streams a task and fetches it again."""

import asyncio
import json
import sys
import uuid

import httpx
from a2a.client import A2ACardResolver, ClientConfig, create_client
from a2a.types import GetTaskRequest, Message, Part, Role, SendMessageRequest, TaskState
from a2a.utils.signing import create_signature_verifier
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from google.protobuf.json_format import MessageToDict

seen = {"events": []}


def key_of(key_id, _):
    """The Ed25519 key in a did:key, which is in base58."""
    seen["signer"], number = key_id.split("#")[0], 0
    for digit in seen["signer"].removeprefix("did:key:z"):
        number = number * 58 + "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz".index(digit)
    return Ed25519PublicKey.from_public_bytes(number.to_bytes(34)[2:])


async def main(url, text, binding="JSONRPC"):
    async with httpx.AsyncClient(timeout=180) as http:
        verifier = create_signature_verifier(key_of, ["EdDSA"])
        card = await A2ACardResolver(http, url).get_agent_card(signature_verifier=verifier)
        seen["extensions"] = {it.uri: MessageToDict(it.params) for it in card.capabilities.extensions}
        client = await create_client(card, ClientConfig(httpx_client=http, supported_protocol_bindings=[binding]))
        message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=text)])
        async for event in client.send_message(SendMessageRequest(message=message)):
            seen["events"].append(event.WhichOneof("payload").removesuffix("_update"))
            if event.HasField("task"):
                seen["task"], seen["context"] = event.task.id, event.task.context_id
            if event.HasField("artifact_update"):
                seen["text"] = event.artifact_update.artifact.parts[0].text
        task = await client.get_task(GetTaskRequest(id=seen["task"]))
        seen["state"] = TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
    print(json.dumps(seen))


asyncio.run(main(*sys.argv[1:]))
