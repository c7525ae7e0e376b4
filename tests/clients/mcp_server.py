"""The stock MCP server, with what the conformance suite asks for, and `echo` and `add`.

It serves streamable HTTP at /mcp on $PORT and prints the port first. With the argument `stdio`, it serves that.
"""

import json
import os
import socket
import sys
from typing import Annotated

import anyio
import uvicorn
from mcp import types
from mcp.server.mcpserver import Audio, Context, Image, MCPServer, UserMessage
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

# The suite looks at types and encodings only, so a format's signature is enough.
PNG, WAV = b"\x89PNG\r\n\x1a\n", b"RIFF\x04\0\0\0WAVE"

server = MCPServer("stock", version="1.0.0", log_level="CRITICAL")


class Sum(BaseModel):
    sum: int


class Account(BaseModel):
    username: str
    email: str


def tool(description):
    return server.tool(description=description)


def embedded(uri, text):
    contents = types.TextResourceContents(uri=uri, mime_type="text/plain", text=text)
    return types.EmbeddedResource(type="resource", resource=contents)


def question(field, kind):
    schema = {"type": "object", "properties": {field: {"type": kind}}, "required": [field]}
    return types.ElicitRequest(params=types.ElicitRequestFormParams(message=f"{field}?", requested_schema=schema))


def to_model(text):
    return [types.SamplingMessage(role="user", content=types.TextContent(type="text", text=text))]


def sampling():
    return types.CreateMessageRequest(params=types.CreateMessageRequestParams(messages=to_model("Hi"), max_tokens=100))


def once_answered(context, requests, state=None):
    if requests.keys() <= (context.input_responses or {}).keys():
        return "Hello, state-ok"
    return types.InputRequiredResult(input_requests=requests, request_state=state)


@tool("Says the text back.")
def echo(text: str):
    return text


@tool("Adds two numbers.")
def add(a: int, b: int) -> Sum:
    return Sum(sum=a + b)


@tool("Takes an argument that is mirrored in a header.")
def test_custom_headers(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    return region


@tool("Gives text.")
def test_simple_text():
    return "Some text."


@tool("Gives a picture.")
def test_image_content():
    return Image(data=PNG, format="png")


@tool("Gives a sound.")
def test_audio_content():
    return Audio(data=WAV, format="wav")


@tool("Gives a resource.")
def test_embedded_resource():
    return embedded("test://embedded-resource", "Embedded.")


@tool("Gives text, a picture and a resource.")
def test_multiple_content_types():
    return ["Three kinds:", test_image_content(), embedded("test://mixed-content-resource", "Mixed.")]


@tool("Fails.")
def test_error_handling():
    raise ToolError("It failed on purpose.")


@tool("Logs three lines.")
async def test_tool_with_logging(context: Context):
    for line in "Started", "Working", "Finished":
        await context.info(line)
        await anyio.sleep(0.05)
    return "Logged."


@tool("Reports progress three times.")
async def test_tool_with_progress(context: Context):
    for done in 0, 50, 100:
        await context.report_progress(done, 100)
        await anyio.sleep(0.05)
    return "Finished."


@tool("Asks the client's model, with a request from the server.")
async def test_sampling(prompt: str, context: Context):
    reply = await context.session.create_message(
        to_model(prompt), max_tokens=100, related_request_id=context.request_id
    )
    return f"LLM response: {reply.content.text}"


@tool("Asks the user, with a request from the server.")
async def test_elicitation(message: str, context: Context):
    return f"User response: {await context.elicit(message, Account)}"


@tool("Needs the user's name.")
def test_input_required_result_elicitation(context: Context):
    return once_answered(context, {"user_name": question("name", "string")})


@tool("Needs the client's model.")
def test_input_required_result_sampling(context: Context):
    return once_answered(context, {"capital_question": sampling()})


@tool("Needs the client's roots.")
def test_input_required_result_list_roots(context: Context):
    return once_answered(context, {"client_roots": types.ListRootsRequest()})


@tool("Needs three things at once.")
def test_input_required_result_multiple_inputs(context: Context):
    needs = {"user_name": question("name", "string"), "greeting": sampling(), "client_roots": types.ListRootsRequest()}
    return once_answered(context, needs, "asked")


@server.tool("test_input_required_result_tampered_state", description="Refuses a state that was changed.")
@tool("Needs a confirmation, and keeps state meanwhile.")
def test_input_required_result_request_state(context: Context):
    return once_answered(context, {"confirm": question("ok", "boolean")}, "asked")


@server.resource("test://static-text", description="Some text.", mime_type="text/plain")
def static_text():
    return "A text resource."


@server.resource("test://static-binary", description="A picture.", mime_type="image/png")
def static_binary():
    return PNG


@server.resource("test://template/{id}/data", description="A record.", mime_type="application/json")
def record(id: str):
    return json.dumps({"id": id})


@server.prompt(description="Takes nothing.")
def test_simple_prompt():
    return "A prompt."


@server.prompt(description="Takes two arguments.")
def test_prompt_with_arguments(arg1: str, arg2: str):
    return f"A prompt with {arg1} and {arg2}."


@server.prompt(description="Holds a resource.")
def test_prompt_with_embedded_resource(resourceUri: str):
    return [UserMessage(embedded(resourceUri, "Embedded.")), UserMessage("Read it.")]


@server.prompt(description="Holds a picture.")
def test_prompt_with_image():
    return [UserMessage(test_image_content().to_image_content()), UserMessage("Look at it.")]


@server.completion()
async def complete(reference, argument, context):
    return types.Completion(values=[argument.value + "ing"])


if sys.argv[1:] == ["stdio"]:
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
    # Connections inherit it. asyncio sets it only on listeners that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="warning")).run([listener])
