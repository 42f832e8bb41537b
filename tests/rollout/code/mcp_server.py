import sys

from mcp.server import MCPServer
from mcp.types import EmbeddedResource, TextResourceContents

server = MCPServer("sums")


@server.tool()
def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return f"served {a + b}"


@server.tool()
def read() -> EmbeddedResource:
    """Reads the notes."""
    return EmbeddedResource(type="resource", resource=TextResourceContents(uri="file:///notes", text="Milk."))


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
