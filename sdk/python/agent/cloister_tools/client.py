"""An MCP client for one server's tools, in whichever revision the server speaks."""

import itertools
import threading
from typing import Any

from . import revisions
from .errors import Rejected, ServerError, raise_if_denied
from .transport import Endpoint, Reply

LIST_SECONDS = 30.0
# A call can wait for a person's approval.
CALL_SECONDS = 900.0
MAX_PAGES = 1000
_MAX_ROUNDS = 10


class Client:
    def __init__(self, url: str) -> None:
        self.endpoint = Endpoint(url)
        self._ids = itertools.count(1)
        self._negotiating = threading.Lock()
        self._agreed: dict[str, str] | None = None
        self._definitions: dict[str, dict[str, Any]] | None = None

    def definitions(self) -> list[dict[str, Any]]:
        """The tools as the server lists them. It is asked once."""
        if self._definitions is None:
            self._definitions = self._list()
        return list(self._definitions.values())

    def call(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        params = {"name": tool, "arguments": arguments}
        for _ in range(_MAX_ROUNDS):
            result = self._call_once(params)
            if result.get("resultType") != "input_required":
                return result
            if result.get("inputRequests") or "requestState" not in result:
                break
            params["requestState"] = result["requestState"]
        raise ServerError(f"{tool!r} asks for input from a user or a model. Call it with a client that has them.")

    def _call_once(self, params: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._request("tools/call", params, CALL_SECONDS)
        except Rejected as rejection:
            if rejection.code != revisions.HEADER_MISMATCH:
                raise
        # The tool did not run. Only its present definition tells which arguments it wants as headers.
        self._definitions = self._list()
        return self._request("tools/call", params, CALL_SECONDS)

    def _list(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        params: dict[str, Any] = {}
        for _ in range(MAX_PAGES):
            try:
                page = self._request("tools/list", params, LIST_SECONDS)
            except Rejected as rejection:
                # A server may have only resources or prompts.
                if rejection.code == revisions.NO_SUCH_METHOD and self._agreed and not params:
                    return found
                raise
            if not isinstance(page.get("tools"), list):
                raise ServerError(f"{self.endpoint.url} answered tools/list without a list. Is it an MCP server?")
            for definition in page["tools"]:
                if isinstance(definition, dict) and isinstance(definition.get("name"), str):
                    found.setdefault(definition["name"], definition)
            if (cursor := page.get("nextCursor")) is None:
                return found
            if cursor == params.get("cursor"):
                break
            params = {"cursor": cursor}
        raise ServerError(f"The list of tools at {self.endpoint.url} does not end. Check how the server pages it.")

    def _request(self, method: str, params: dict[str, Any], seconds: float) -> dict[str, Any]:
        headers = self._session()
        try:
            return self._send(method, params, headers, seconds)[0]
        except Rejected as rejection:
            if rejection.status != 404 or "Mcp-Session-Id" not in headers:
                raise
        # The server has forgotten the session, so it did nothing.
        return self._send(method, params, self._session(expired=headers), seconds)[0]

    def _session(self, expired: dict[str, str] | None = None) -> dict[str, str]:
        """The headers that every request carries."""
        with self._negotiating:
            if self._agreed is None or self._agreed is expired:
                self._agreed = self._discover() or self._initialize()
            return self._agreed

    def _discover(self) -> dict[str, str] | None:
        headers = {"MCP-Protocol-Version": revisions.STATELESS}
        try:
            offered = self._send("server/discover", {}, headers, LIST_SECONDS)[0].get("supportedVersions")
        except Rejected:
            return None
        return headers if isinstance(offered, list) and revisions.STATELESS in offered else None

    def _initialize(self) -> dict[str, str]:
        params = {"protocolVersion": revisions.WITH_HANDSHAKE[0], "capabilities": {}, "clientInfo": revisions.IDENTITY}
        result, session = self._send("initialize", params, {}, LIST_SECONDS)
        if (revision := result.get("protocolVersion")) not in revisions.WITH_HANDSHAKE:
            raise ServerError(f"{self.endpoint.url} speaks the unknown revision {revision!r}. Update Cloister.")
        headers = {"MCP-Protocol-Version": str(revision), **({"Mcp-Session-Id": session} if session else {})}
        self._tell({"method": "notifications/initialized"}, headers)
        return headers

    def _send(
        self, method: str, params: dict[str, Any], headers: dict[str, str], seconds: float
    ) -> tuple[dict[str, Any], str | None]:
        """The result, and the session that came with it."""
        if headers.get("MCP-Protocol-Version") == revisions.STATELESS:
            about = {"protocolVersion": revisions.STATELESS, "clientCapabilities": {}, "clientInfo": revisions.IDENTITY}
            params = {**params, "_meta": {revisions.META + key: value for key, value in about.items()}}
            headers = {**headers, "Mcp-Method": method}
            if method == "tools/call":
                schema = (self._definitions or {}).get(params["name"], {}).get("inputSchema")
                headers["Mcp-Name"] = revisions.header_value(params["name"])
                headers |= revisions.argument_headers(schema, params["arguments"])
        request = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        with self.endpoint.exchange(request, headers, seconds) as reply:
            response = self._await_response(reply, request["id"], headers)
        if reply.status < 300 and isinstance(response, dict) and isinstance(response.get("result"), dict):
            return response["result"], reply.headers.get("Mcp-Session-Id")
        raise_if_denied(response, "denied")
        if isinstance(response, dict) and isinstance(error := response.get("error"), dict):
            raise_if_denied(error.get("data"), "denied")
            message = f"{self.endpoint.url} rejected {method}: {error.get('message')!s:.2000}"
            raise Rejected(message, reply.status, error.get("code"))
        message = f"{self.endpoint.url} answered {method} with HTTP {reply.status} and no result"
        raise Rejected(f"{message}: {response!s:.200}" if response else message, reply.status)

    def _await_response(self, reply: Reply, request_id: object, headers: dict[str, str]) -> Any:
        for message in reply.messages():
            if reply.status >= 300:
                return message
            if not isinstance(message, dict):
                continue
            if "method" not in message:
                if message.get("id") == request_id or (message.get("id") is None and "error" in message):
                    return message
            elif "id" in message:
                # The server waits for an answer, though this client declared no capabilities.
                refusal = {"error": {"code": revisions.NO_SUCH_METHOD, "message": "This client only calls tools."}}
                self._tell(
                    {"id": message["id"], **({"result": {}} if message["method"] == "ping" else refusal)}, headers
                )
        return None

    def _tell(self, message: dict[str, Any], headers: dict[str, str]) -> None:
        with self.endpoint.exchange({"jsonrpc": "2.0", **message}, headers, LIST_SECONDS):
            pass
