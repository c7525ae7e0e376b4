import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from cloister_agent import Denied
from cloister_tools import ServerError, ToolError, client, transport
from cloister_tools.results import unwrap

from .support import NEW, OLD, ROOT, Case, Server, text, tool

TERMS = {"tag": "customer.card", "party": "mail", "reason": "no grant"}


def on_call(act):
    return lambda handler, message: message.get("method") == "tools/call" and act(handler, message)


class Calls(Case):
    def connect(self, server):
        connected = client.Client(server if isinstance(server, str) else self.gateway(it=server) + "/it")
        self.addCleanup(connected.endpoint.close)
        return connected

    def test_each_revision_and_framing_lists_all_pages_and_calls_on_one_connection(self):
        for revision, streams in itertools.product([NEW, OLD, "2025-03-26"], [False, True]):
            with self.subTest(revision=revision, streams=streams), patch.object(transport, "_LINGER_SECONDS", 10):
                server = Server([tool(f"t{number}") for number in range(7)], revision, streams, page=3)
                connected = self.connect(server)
                self.assertEqual(connected.definitions(), server.tools)
                for number in range(3):
                    self.assertEqual(unwrap(connected.call("t6", {"n": number})), ["t6", {"n": number}])
                self.assertEqual(len(server.ports), 1)

    def test_threads_each_get_their_own_answer(self):
        connected = self.connect(Server(revision=OLD))
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda n: unwrap(connected.call("echo", {"n": n}))[1]["n"], range(40)))
        self.assertEqual(answers, list(range(40)))

    def test_an_expired_session_and_a_closed_connection_are_replaced(self):
        server = Server(revision=OLD, intercept=on_call(lambda handler, _: setattr(handler, "close_connection", True)))
        connected = self.connect(server)
        connected.call("echo", {})
        time.sleep(0.3)
        server.session, server.intercept = "second", None
        self.assertEqual(unwrap(connected.call("echo", {})), ["echo", {}])

    def test_a_call_whose_reply_is_lost_is_not_sent_again(self):
        server = Server(intercept=on_call(lambda handler, _: not setattr(handler, "close_connection", True)))
        with self.assertRaisesRegex(ServerError, "connection .* failed"):
            self.connect(server).call("echo", {})
        self.assertEqual([message["method"] for message in server.seen], ["server/discover", "tools/call"])

    def test_nonsense_floods_and_silence_fail_that_call_alone(self):
        server = Server()
        connected = self.connect(server)
        for act, complaint in [
            (lambda handler, _: handler.send(200, "<html>"), "not JSON"),
            (lambda handler, _: handler.send(200, "[" * 50_000), "not JSON"),
            (lambda handler, _: handler.send(200, '{"id": "other", "result": {}}'), "no result"),
            (lambda handler, _: handler.send(502, "bad gateway"), "502.*bad gateway"),
            (lambda handler, _: handler.stream(itertools.repeat("x" * 9999)), "more than"),
            (lambda handler, _: handler.stream([": still here\n"]), "did not answer within"),
        ]:
            server.intercept = on_call(act)
            with patch.object(client, "CALL_SECONDS", 1), patch.object(transport, "MAX_REPLY_BYTES", 100_000):
                self.assertRaisesRegex(ServerError, complaint, connected.call, "echo", {})
            server.intercept = None
            self.assertEqual(unwrap(connected.call("echo", {})), ["echo", {}])

    def test_a_list_without_end_fails(self):
        self.assertRaisesRegex(ServerError, "does not end", self.connect(Server(page=0)).definitions)

    def test_a_servers_ping_is_answered_and_a_stream_left_open_does_not_hold_the_call(self):
        def act(handler, message):
            events = [{"id": "p", "method": "ping"}, {"id": message["id"], "result": text("done")}]
            return handler.stream(f"data: {json.dumps(event)}\n\n" for event in events)

        server = Server(revision=OLD, intercept=on_call(act))
        self.assertEqual(unwrap(self.connect(server).call("echo", {})), "done")
        self.assertEqual(server.seen[-1], {"jsonrpc": "2.0", "id": "p", "result": {}})

    def test_a_refused_request_raises_denied(self):
        with self.assertRaises(Denied) as caught:
            self.connect(Server()).call("echo", {"error": {"code": -32000, "data": {"denied": TERMS}}})
        self.assertEqual(vars(caught.exception), TERMS)

    def test_the_stock_server_in_both_revisions(self):
        port = self.listen(ROOT / "tests/clients/mcp_server.py", PYTHONPATH=self.stock())
        url = f"http://127.0.0.1:{port}/mcp"
        new, old = self.connect(url), self.connect(url)
        old._discover = lambda: None
        for connected, revision in (new, NEW), (old, OLD):
            self.assertEqual(unwrap(connected.call("test_custom_headers", {"region": " Zürich"})), " Zürich")
            self.assertEqual(connected._session()["MCP-Protocol-Version"], revision)
            self.assertEqual(unwrap(connected.call("add", {"a": 1, "b": 2})), {"sum": 3})
            self.assertEqual(unwrap(connected.call("test_tool_with_progress", {})), "Finished.")
            self.assertEqual(unwrap(connected.call("test_image_content", {}))[0]["type"], "image")
            self.assertRaisesRegex(ToolError, "on purpose", unwrap, connected.call("test_error_handling", {}))
        self.assertRaisesRegex(ServerError, "asks for input", new.call, "test_input_required_result_sampling", {})


class Results(Case):
    def test_the_most_structured_form_is_returned(self):
        mixed = {"content": [*text("see")["content"], {"type": "image"}]}
        for result, value in [
            (text("[1]", structuredContent={}), {}),
            (text('{"a": 1}'), {"a": 1}),
            (text("1", "2"), [1, 2]),
            (text("one", "2"), "one\n2"),
            (text("NaN"), "NaN"),
            (mixed, mixed["content"]),
            ({}, []),
            (text("other", _meta={"cloister/reply": "handle"}), "handle"),
        ]:
            self.assertEqual(unwrap(result), value)

    def test_a_refusal_is_told_from_a_failure(self):
        with self.assertRaises(Denied) as caught:
            unwrap(text("no", isError=True, _meta={"cloister/denied": TERMS}))
        self.assertEqual(vars(caught.exception), TERMS)
        self.assertRaisesRegex(ToolError, "^broke$", unwrap, text("broke", isError=True))
