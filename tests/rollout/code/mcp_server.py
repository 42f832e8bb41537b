import os
import sys

from mcp.server import MCPServer
from mcp.types import (
    BlobResourceContents,
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    TextContent,
    TextResourceContents,
)

server = MCPServer("sums")


@server.tool()
def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return f"served {a + b}"


@server.tool()
def read() -> EmbeddedResource:
    """Reads the notes."""
    return EmbeddedResource(type="resource", resource=TextResourceContents(uri="file:///notes", text="Milk."))


@server.tool()
def report(fails: bool = False, is_bare: bool = False) -> CallToolResult:
    """Has its findings only as structured content."""
    notes = [] if is_bare else [TextContent(type="text", text="See below.")]
    return CallToolResult(content=notes, structured_content={"depth": 4, "port": "Tromsø"}, is_error=fails)


@server.tool()
def primes() -> list[int]:
    """Gives a list."""
    return [2, 3]


@server.tool()
def point() -> dict[str, int]:
    """Gives an object."""
    return {"x": 1}


@server.tool()
def files() -> CallToolResult:
    """Gives a link, a text as a blob, and an image."""
    link = ResourceLink(type="resource_link", uri="file:///map", name="map", description="The harbour.")
    table = BlobResourceContents(uri="file:///table", mime_type="text/csv", blob="YSxi")
    image = ImageContent(type="image", data="", mime_type="image/png")
    return CallToolResult(content=[link, EmbeddedResource(type="resource", resource=table), image])


@server.tool()
def end(marker: str = "") -> str:
    """Ends the server: always, or only while the marker exists."""
    if marker and not os.path.exists(marker):
        return "alive"
    if marker:
        os.remove(marker)
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
