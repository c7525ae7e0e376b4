// URL TEXT [JSONRPC | HTTP+JSON]: with @a2a-js/sdk, checks an agent's card, streams a task and fetches it again.
// It is run with --eval, in the folder that holds the package.

import { createPublicKey, randomUUID } from "node:crypto";
import { SendMessageRequest, TaskState, verifyAgentCardSignature } from "@a2a-js/sdk";
import { ClientFactory, ClientFactoryOptions } from "@a2a-js/sdk/client";

const [url, text, binding = "JSONRPC"] = process.argv.slice(1);
const seen = { events: [] };
// The SDK reports here each signature that is meant for another reader.
console.debug = () => {};

// The Ed25519 key in a did:key, which is in base58.
async function keyOf(keyId) {
  seen.signer = keyId.split("#")[0];
  const digits = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz";
  const encoded = [...seen.signer.slice("did:key:z".length)];
  const number = encoded.reduce((sum, digit) => sum * 58n + BigInt(digits.indexOf(digit)), 0n);
  const x = Buffer.from(number.toString(16), "hex").subarray(2).toString("base64url");
  return createPublicKey({ format: "jwk", key: { kty: "OKP", crv: "Ed25519", x } });
}

// The verifier needs the JSON as it came: it drops the security schemes of a card that has been parsed.
const card = await (await fetch(`${url}/.well-known/agent-card.json`)).json();
await verifyAgentCardSignature(keyOf)(card);
seen.extensions = Object.fromEntries(card.capabilities.extensions.map(({ uri, params }) => [uri, params]));

// Without the slash, the SDK would look for the card beside the URL's last segment.
const options = ClientFactoryOptions.createFrom(ClientFactoryOptions.default, { preferredTransports: [binding] });
const client = await new ClientFactory(options).createFromUrl(`${url}/`);
const message = { messageId: randomUUID(), role: "ROLE_USER", parts: [{ text }] };
for await (const { payload } of client.sendMessageStream(SendMessageRequest.fromJSON({ message }))) {
  seen.events.push(payload.$case.replace("Update", ""));
  if (payload.$case === "task") [seen.task, seen.context] = [payload.value.id, payload.value.contextId];
  if (payload.$case === "artifactUpdate") seen.text = payload.value.artifact.parts[0].content.value;
}
const task = await client.getTask({ id: seen.task });
seen.state = TaskState[task.status.state].replace("TASK_STATE_", "").toLowerCase();
console.log(JSON.stringify(seen));
