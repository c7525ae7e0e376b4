"""URL TEXT: with a2a-sdk 0.3, checks an agent's card, streams a task and fetches it again."""

import asyncio
import json
import sys

import httpx
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory, create_text_message_object
from a2a.types import TaskQueryParams
from a2a.utils.signing import create_signature_verifier
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

seen = {"events": []}


def key_of(key_id, _):
    """The Ed25519 key in a did:key, which is in base58."""
    seen["signer"], number = key_id.split("#")[0], 0
    for digit in seen["signer"].removeprefix("did:key:z"):
        number = number * 58 + "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz".index(digit)
    return Ed25519PublicKey.from_public_bytes(number.to_bytes(34)[2:])


async def main(url, text):
    async with httpx.AsyncClient(timeout=180) as http:
        verifier = create_signature_verifier(key_of, ["EdDSA"])
        card = await A2ACardResolver(http, url).get_agent_card(signature_verifier=verifier)
        seen["extensions"] = {it.uri: it.params for it in card.capabilities.extensions}
        client = ClientFactory(ClientConfig(httpx_client=http)).create(card)
        async for task, update in client.send_message(create_text_message_object(content=text)):
            seen["events"].append((update or task).kind.removesuffix("-update"))
            seen["task"], seen["context"] = task.id, task.context_id
            if seen["events"][-1] == "artifact":
                seen["text"] = update.artifact.parts[0].root.text
        seen["state"] = (await client.get_task(TaskQueryParams(id=seen["task"]))).status.state.value
    print(json.dumps(seen))


asyncio.run(main(*sys.argv[1:]))
