"""Lets Python import the generated modules from memory. Importing a server's module asks that server alone."""

import linecache
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import catalog, modules


class _Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self._tools: dict[str, catalog.Tool] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == modules.PACKAGE:
            return ModuleSpec(name, self, loader_state=modules.ROOT_SOURCE, is_package=True)
        parent, _, last = name.rpartition(".")
        # A `tools` that was imported from files stays with its files.
        if getattr(sys.modules.get(parent), "__loader__", None) is not self:
            return None
        if name in self._tools:
            return ModuleSpec(name, self, loader_state=modules.tool_source(self._tools[name]))
        if parent != modules.PACKAGE or (server := catalog.servers_by_module().get(last)) is None:
            return None
        tools = catalog.tools_of(server)
        self._tools |= {f"{name}.{tool.function}": tool for tool in tools}
        return ModuleSpec(name, self, loader_state=modules.server_source(tools), is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        source = module.__spec__.loader_state
        file = f"<generated>/{module.__name__.replace('.', '/')}.py"
        # For tracebacks and inspect.getsource.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), vars(module))
        if module.__name__ == modules.PACKAGE:
            vars(module).update(__getattr__=_server_module, __dir__=lambda: list(catalog.servers_by_module()))


def _server_module(name: str) -> Any:
    """Makes `tools.crm` work after a bare `import tools`."""
    if name.startswith("_"):
        raise AttributeError(name)
    if name not in (known := catalog.servers_by_module()):
        raise AttributeError(f"There is no server {name!r}. The policy offers: {', '.join(known) or 'none'}.")
    return __import__(f"{modules.PACKAGE}.{name}", fromlist=["__all__"])


def install() -> None:
    sys.meta_path.insert(0, _Importer())
