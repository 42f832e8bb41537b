"""These names are how TRL, verl, OpenAI, Anthropic and MCP write an image, in data and in a tool's result alike."""

import re

IMAGE_PARTS = ("image", "image_url", "input_image")  # the `type` of a message's part
SOURCES = ("bytes", "image", "image_url", "url", "base64", "source", "data", "path")  # its keys, by precedence
ENCODED_IMAGE = re.compile(r"data:image/[\w.+-]+;base64,|(/9j/|iVBORw0KGgo|UklGR|R0lGOD)[\w+/=]{32}")
