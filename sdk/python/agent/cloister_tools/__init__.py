"""Code Mode: the MCP tools of a sandbox as typed Python modules.

After `import cloister_tools`, `from tools.crm import get_customer` gives the tool `get_customer` of the server `crm`.
"""

from . import importer
from .catalog import UNSET, Tool, call, list_tools
from .errors import ServerError, ToolError
from .finding import search
from .modules import write

__all__ = ["UNSET", "ServerError", "Tool", "ToolError", "call", "list_tools", "search", "write"]

importer.install()
