"""Tools, environments and agents that show images. Run as a program, it is an MCP server."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image


def drawn(seed, size=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def encoded(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def url_of(image):
    return f"data:image/png;base64,{encoded(image)}"


@dataclass
class ToolResponse:
    text: str
    image: list
    video: list | None = None


def look(form: str):
    """Shows an image.

    Args:
        form: How.
    """
    image, text = drawn(1), {"type": "text", "text": "Here."}
    if form.startswith("raise "):
        raise ValueError(form[6:].replace("(", "<"))
    return {
        "pil": image,
        "trl": [{"type": "image", "image": image}, text],
        "openai": [text, {"type": "image_url", "image_url": {"url": url_of(image)}}],
        "verl": ToolResponse("Here.", [image]),
        "dict": {"screen": np.array(image), "lives": 3},
        "hits": {"hits": [{"type": "image", "url": "https://example.invalid/a.png"}]},
        "long": ["a" * 30, image, "b" * 30],
        "damaged": [{"type": "image_url", "image_url": {"url": url_of(image)[:400] + "=="}}],
        "path": [{"type": "image", "image": __file__}],
        "thin": drawn(1, (600, 2)),
        "video": ToolResponse("Here.", [], [image]),
        "large": drawn(1, (96, 64)),
    }.get(form) or [{"type": "text", "text": piece} for piece in form.replace("(", "<").split("|")]


class Zoom:
    def reset(self, image, prompt, **_):
        self.image, self.is_in_the_prompt = image, prompt[0]["content"][0]["image"] == image
        return [{"type": "text", "text": " Its mirror: "}, {"type": "image", "image": image.transpose(0)}]

    def crop(self, right: int):
        """Crops the image.

        Args:
            right: Its new width.
        """
        return self.image.crop((0, 0, right, self.image.height))

    def get_reward(self):
        return float(self.is_in_the_prompt)


class Frames:
    """Each action changes the next frame."""

    def reset(self, seed=None):
        self.steps = 0
        return drawn(seed), {}

    def step(self, action):
        self.steps += 1
        number = sum(action.encode(errors="replace"))
        return ["Now ", np.array(drawn(number, (32 * self.steps, 48)))], number % 5, self.steps == 3, False, {}


def agent(row, base_url, api_key):
    """Goes on with a new image, and then rewrites its history in another API."""
    import anthropic
    import openai

    gpt, messages = openai.OpenAI(base_url=base_url, api_key=api_key), row["prompt"]
    first = gpt.chat.completions.create(model="policy", messages=messages).choices[0].message
    half = row["image"].crop((0, 0, 32, 32))
    messages += [first, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url_of(half)}}]}]
    gpt.chat.completions.create(model="policy", messages=messages)
    source = {"type": "base64", "media_type": "image/png", "data": encoded(half.rotate(90))}
    anew = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "And this?"}]}]
    anthropic.Anthropic(base_url=base_url, api_key=api_key).messages.create(model="policy", max_tokens=9, messages=anew)
    parts = [{"type": "input_text", "text": "Or "}, {"type": "input_image", "image_url": url_of(half)}]
    last = gpt.responses.create(model="policy", input=[{"role": "user", "content": parts}])
    return sum(last.output_text.encode(errors="replace")) % 5


if __name__ == "__main__":
    from mcp.server import MCPServer
    from mcp.types import ImageContent, TextContent

    server = MCPServer("camera")

    @server.tool()
    def snap() -> list[TextContent | ImageContent]:
        """Takes a picture."""
        return [
            TextContent(type="text", text="Here."),
            ImageContent(type="image", data=encoded(drawn(1)), mime_type="image/png"),
        ]

    server.run()
