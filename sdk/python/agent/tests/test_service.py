import http.client
import json

from cloister_tools.interpreter import MAX_OUTPUT_BYTES

from .support import NEW, OLD, ROOT, Case, Server, tool

TOOLS = [
    tool("getCustomer", "Gives one customer by number. It is quick.", id={"type": "string"}),
    tool("delete_customer", "Deletes a customer for good."),
    tool("list_invoices", "Lists the invoices that were sent to a customer."),
    tool("create_company", "Adds a company."),
    tool("echo", "Says it back.", result={}),
]


class Service(Case):
    def setUp(self):
        super().setUp()
        self.crm = Server(TOOLS)
        self.gateway(crm=self.crm, down=self.down())
        self.port = self.listen("-m", "cloister_tools", "serve")
        self.connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self.addCleanup(self.connection.close)

    def http(self, method, body=None, **headers):
        self.connection.request(method, "/", body, headers)
        response = self.connection.getresponse()
        return response.status, json.loads(response.read() or "null")

    def ask(self, method, **params):
        return self.http("POST", json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))[1]

    def call(self, name, fails=False, **arguments):
        result = self.ask("tools/call", name=name, arguments=arguments)["result"]
        self.assertEqual(result["isError"], fails, result)
        return result["content"][0]["text"]

    def test_both_revisions_start_without_asking_any_server(self):
        self.assertEqual(self.ask("initialize", protocolVersion=OLD)["result"]["protocolVersion"], OLD)
        self.assertEqual(self.http("POST", '{"jsonrpc": "2.0", "method": "notifications/initialized"}'), (202, None))
        self.assertEqual(self.ask("ping")["result"], {})
        self.assertIn(NEW, self.ask("server/discover")["result"]["supportedVersions"])
        listed = self.ask("tools/list", _meta={"io.modelcontextprotocol/protocolVersion": NEW})["result"]
        self.assertEqual([each["name"] for each in listed["tools"]], ["search", "execute"])
        self.assertEqual(listed["resultType"], "complete")
        self.assertEqual(self.call("execute", code="print(1)"), "1\n")
        self.assertEqual(self.crm.seen, [])

    def test_wrong_requests_get_the_protocols_errors(self):
        self.assertEqual(self.http("GET"), (404, None))
        self.assertEqual(self.http("POST", "{")[1]["error"]["code"], -32700)
        self.assertEqual(self.http("POST", iter([b"[", b"]"]))[1]["error"]["code"], -32600)
        self.assertEqual(self.http("POST", "{}", Origin="http://page.example")[0], 403)
        self.assertEqual(self.ask("resources/list")["error"]["code"], -32601)
        self.assertEqual(self.ask("tools/call", name="other")["error"]["code"], -32602)
        self.assertEqual(
            self.ask("ping", _meta={"io.modelcontextprotocol/protocolVersion": "1"})["error"]["code"], -32022
        )
        self.assertIn("detail is one of", self.call("search", fails=True, query="x", detail="all"))
        self.assertIn("seconds", self.call("execute", fails=True, code="", seconds=0))

    def test_search_ranks_and_tells_of_a_server_that_is_down(self):
        for query, best in [
            ("fetch the customer", "getCustomer"),
            ("removing customers", "delete_customer"),
            ("an invoice", "list_invoices"),
            ("new companies", "create_company"),
        ]:
            found, notice = self.call("search", query=query, detail="names", limit=1).splitlines()
            self.assertEqual(found, f"crm.{best}")
            self.assertIn("down is unavailable", notice)
        self.assertIn("crm.getCustomer: Gives one customer by number.\n", self.call("search", query="number"))
        exact = self.call("search", query="crm.getCustomer crm.echo", detail="definitions")
        self.assertEqual((exact.count("def "), "id: str = UNSET" in exact), (2, True))
        self.assertIn("No tool matches", self.call("search", query="zebra"))
        self.assertIn("crm: 5 tools", self.call("search", query=""))

    def test_variables_outlast_a_failure_and_the_time_limit(self):
        self.call("execute", code="from tools import crm\nkept = crm.getCustomer(id='7')")
        refusal = {
            "isError": True,
            "_meta": {"cloister/denied": {"tag": "card", "party": "mail", "reason": "no grant"}},
        }
        failure = self.call("execute", fails=True, code=f"print('before')\ncrm.echo(result={refusal})")
        self.assertRegex(failure, r"(?s)\Abefore\nTraceback.*line 2.*Denied: card to mail: no grant\n\Z")
        self.assertEqual(failure.count("File "), 1)
        self.assertIn("SyntaxError", self.call("execute", fails=True, code="("))
        self.assertIn(
            "stopped after", self.call("execute", fails=True, code="import time; time.sleep(99)", seconds=0.1)
        )
        self.assertEqual(self.call("execute", code="print(kept)"), "['getCustomer', {'id': '7'}]\n")

    def test_code_that_will_not_stop_or_that_crashes_is_replaced(self):
        deaf = "import signal, time; lost = 1; signal.signal(signal.SIGALRM, signal.SIG_IGN); time.sleep(99)"
        self.assertIn("did not stop", self.call("execute", fails=True, code=deaf, seconds=0.2))
        self.assertIn("NameError", self.call("execute", fails=True, code="lost"))
        self.assertRegex(self.call("execute", fails=True, code="import os; print(5); os._exit(3)"), "5\n\n.*status 3")
        self.assertEqual(self.call("execute", code="import os; os.system('echo child')"), "child\n")

    def test_long_output_keeps_its_start_and_the_traceback(self):
        printed = self.call("execute", fails=True, code="print('start' + 'x' * 10**6); 1 / 0")
        self.assertRegex(printed, r"(?s)\Astartx.*bytes cut.*ZeroDivisionError")
        self.assertLess(len(printed), MAX_OUTPUT_BYTES + 100)

    def test_the_stock_client(self):
        self.environment["PYTHONPATH"] = self.stock()
        code = json.dumps({"code": "from tools.crm import echo; print(echo()[0])"})
        seen = json.loads(
            self.python(ROOT / "tests/clients/mcp_client.py", f"http://127.0.0.1:{self.port}/", "execute", code)
        )
        self.assertEqual((seen["revision"], seen["tools"]), (NEW, ["search", "execute"]))
        self.assertEqual(seen["result"]["content"][0]["text"], "echo\n")
