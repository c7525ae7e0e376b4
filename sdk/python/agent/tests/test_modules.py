import ast
import inspect
import json
import random
import shutil
import subprocess
import tomllib
import typing
import warnings

from cloister_tools import Tool, modules

from .support import OLD, Case, Server, tool

AWKWARD = [
    *["class", "None", "list", "str", "Any", "UNSET", "_call", "_others", "_result", "__init__", "__debug__", "Result"],
    *[
        "a-b",
        "a_b",
        "a.b",
        "a b",
        "1st",
        "",
        "..",
        "../../out",
        "/etc/x",
        "ﬁle",
        "file",
        "名前",
        "x" * 300,
        "\0",
        "\ud800",
    ],
    *[
        '"',
        '""""',
        "'",
        "\\",
        '\\"',
        '"""\nraise SystemExit\n"""',
        "x\rraise SystemExit",
        "\u2028\x0c\u202e",
        "type: x",
    ],
]
CUSTOMER = {
    "name": "get-customer",
    "description": "Gives a customer.",
    "inputSchema": {
        "properties": {
            "id": {"type": "string", "description": "Their number."},
            "from": {"enum": ["cache", "source"], "default": "cache"},
            "tags": {"anyOf": [{"type": "null"}, {"type": "array", "items": {"type": "string"}}]},
        },
        "required": ["id"],
    },
    "outputSchema": {
        "$ref": "#/$defs/person",
        "$defs": {
            "person": {
                "type": "object",
                "properties": {"age": {"type": "integer"}, "friends": {"type": "array", "items": {"$ref": "#"}}},
                "required": ["age"],
            }
        },
    },
}


def awkward_tools():
    fields = {name: {"description": name, "enum": [name]} for name in AWKWARD}
    output = {"properties": {name: {"properties": {name: {"$ref": "#"}}} for name in AWKWARD}}
    return [
        {"name": name, "description": name, "inputSchema": {"properties": fields}, "outputSchema": output}
        for name in AWKWARD
    ]


def load(definition):
    source, namespace = modules.tool_source(Tool("s", definition, "s", "f")), {}
    with warnings.catch_warnings(action="error"):
        exec(compile(source.encode(), "generated", "exec"), namespace)
    return source, namespace


class Generation(Case):
    def test_a_definition_reads_as_typed_python(self):
        expected = '''\
class Person(TypedDict):
    age: int
    friends: NotRequired['list[Person]']
def f(
    *,
    id: str,  # Their number.
    from_: Literal['cache', 'source'] = UNSET,  # (default "cache")
    tags: list[str] | None = UNSET,
) -> Person:
    """Gives a customer."""'''
        self.assertEqual(modules.declaration(Tool("crm", CUSTOMER, "crm", "f")), expected)

    def test_any_description_comes_back_as_the_docstring(self):
        chance = random.Random(1)
        for _ in range(2000):
            description = "".join(chance.choices(['"', "\\", "'", "x", "\r", "\0", "é", "\u2028", "N{"], k=6)).strip()
            source = modules.tool_source(Tool("s", tool("t", "x" + description), "s", "f"))
            self.assertEqual(ast.get_docstring(ast.parse(source).body[-1], clean=False), "x" + description)

    def test_random_schemas_give_a_function(self):
        chance = random.Random(2)
        keys = "type properties items anyOf oneOf allOf enum const required $ref additionalProperties default".split()
        leaves = [*AWKWARD, *["object", "array", "null", "#", "#/properties", "#/anyOf/0"] * 4, None, True, 1.5, 3]

        def value(depth):
            kind = chance.random() if depth else 0
            if kind < 0.3:
                return chance.choice(leaves)
            if kind < 0.45:
                return [value(depth - 1) for _ in range(chance.randrange(3))]
            return {chance.choice(keys + ["properties"] * 4): value(depth - 1) for _ in range(chance.randrange(4))}

        for _ in range(1500):
            _, namespace = load({"name": "t", "inputSchema": value(5), "outputSchema": value(5)})
            self.assertIn("return", typing.get_type_hints(namespace["f"]))

    def test_deep_wide_and_multiplying_schemas_stay_small(self):
        deep = {}
        for _ in range(500):
            deep = {"type": "array", "items": deep}
        levels = {str(n): {"anyOf": [{"type": "array", "items": {"$ref": f"#/d/{n + 1}"}}] * 9} for n in range(30)}
        wide = {"properties": {f"p{n}": {"type": "string"} for n in range(50_000)}}
        for schema in deep, {"$ref": "#/d/0", "d": levels}, {"$ref": "#"}, wide:
            source, namespace = load(
                {"name": "t", "description": "x" * 10**6, "inputSchema": schema, "outputSchema": schema}
            )
            self.assertLess(len(source), 30_000)
        self.assertIn("_others", inspect.signature(namespace["f"]).parameters)


class Importing(Case):
    def test_an_import_asks_only_its_server_and_calls_by_the_real_names(self):
        other = Server()
        self.gateway(**{"my-crm": Server([CUSTOMER], OLD), "other": other, "down": self.down()})
        printed = self.python(
            "-c",
            "import cloister_tools, tools, inspect\n"
            "from tools import my_crm\n"
            "from tools.my_crm import get_customer\n"
            "assert get_customer is my_crm.get_customer is tools.my_crm.get_customer\n"
            "assert 'Their number' in inspect.getsource(get_customer)\n"
            "print(get_customer(id='7', from_='cache'), get_customer(id='8', tags=None))",
        )
        expected = "['get-customer', {'id': '7', 'from': 'cache'}] ['get-customer', {'id': '8', 'tags': None}]\n"
        self.assertEqual((printed, other.seen), (expected, []))
        self.assertIn("is running", self.python("-c", "import cloister_tools; from tools import down", status=1))
        self.assertIn("offers: ", self.python("-c", "import cloister_tools, tools; tools.absent", status=1))

    def test_awkward_names_stay_apart_and_reach_the_server_unchanged(self):
        self.gateway(odd=Server(awkward_tools()))
        script = (
            "import cloister_tools, inspect, json\n"
            "from tools import odd\n"
            "functions = [getattr(odd, name) for name in odd.__all__]\n"
            "print(json.dumps([f(**dict.fromkeys(inspect.signature(f).parameters, 1)) for f in functions]))\n"
            "print(hasattr(odd, '__file__'))"
        )
        expected = [[name, dict.fromkeys(AWKWARD, 1)] for name in AWKWARD]
        for from_files in False, True:
            if from_files:
                self.python("-m", "cloister_tools", "write")
            calls, has_file = self.python("-c", "import tools\n" * from_files + script).splitlines()
            self.assertCountEqual(json.loads(calls), expected)
            self.assertEqual(has_file, str(from_files))
        written = [file.parent for file in self.folder.rglob("*.py")]
        self.assertCountEqual(written, [self.folder / "tools"] + [self.folder / "tools/odd"] * (len(AWKWARD) + 1))

    def test_written_modules_pass_a_type_checker_which_catches_a_wrong_call(self):
        if not (mypy := shutil.which("mypy")):
            self.skipTest("mypy is not on the PATH; scripts/test puts it there")
        self.gateway(crm=Server([CUSTOMER]), odd=Server(awkward_tools()[:12]))
        self.python("-m", "cloister_tools", "write")
        (self.folder / "agent.py").write_text("from tools import crm, odd\ncrm.get_customer(id=7)['age'] + 1\n")
        environment = {**self.environment, "MYPYPATH": self.environment.pop("PYTHONPATH"), "PYTHONPATH": ""}
        done = subprocess.run([mypy, "--strict", "agent.py"], cwd=self.folder, env=environment, capture_output=True)
        self.assertRegex(done.stdout.decode(), r'\Aagent.py:2: error: Argument "id".*\nFound 1 error')

    def test_writing_replaces_its_own_files_and_no_others(self):
        server = Server([tool("first")])
        self.gateway(crm=server, down=self.down())
        self.python("-m", "cloister_tools", "write", "out")
        server.tools = [tool("second")]
        self.python("-m", "cloister_tools", "write", "out")
        self.assertCountEqual([file.name for file in self.folder.glob("out/tools/*/*")], ["__init__.py", "second.py"])
        (self.folder / "out/tools/__init__.py").write_text("mine")
        self.assertIn("not generated", self.python("-m", "cloister_tools", "write", "out", status=1))
        self.assertEqual((self.folder / "out/tools/__init__.py").read_text(), "mine")

    def test_a_servers_text_adds_nothing_to_the_pins(self):
        hostile = {**tool("a]\n[allow"), "description": "\n[allow]", "_meta": {"cloister/pin": "0" * 64}}
        self.gateway(crm=Server([hostile]))
        printed = tomllib.loads(self.python("-m", "cloister_tools", "pins"))
        self.assertEqual(printed, {"servers": {"crm": {"tools": {hostile["name"]: {"pin": "0" * 64}}}}})
