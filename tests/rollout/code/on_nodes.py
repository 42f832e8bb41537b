"""Code that notes where it runs, in the folder that the driver's variable NOTES names."""

import json
import os
import time
import urllib.error
import urllib.request
from pathlib import Path

if os.environ.get("BROKEN"):
    raise ImportError("this node lacks a library")


def note(kind):
    """Note this process and its node. On the node that the file `hold` names, wait for as long as that file exists."""
    notes, node = Path(os.environ["NOTES"]), os.environ.get("RAY_NODE_OF_THE_TEST", "driver")
    print(f"{kind} on {node} from {__file__} in {os.readlink('/proc/self/ns/net')}")
    hold = notes / "hold"
    is_held = hold.exists() and hold.read_text() == node
    (notes / f"{'held-' if is_held else ''}{kind}.{node}.{os.getpid()}").touch()
    while is_held and hold.exists():
        time.sleep(0.02)
    return node


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    note("tool")
    return a + b


def where(size: int = 1) -> str:
    """Names the node.

    Args:
        size: How often.
    """
    return note("tool") * size


def agent(row, base_url, api_key):
    messages = [{"role": "user", "content": "Go."}]
    for _ in range(2):
        body = json.dumps({"model": "policy", "messages": messages, "max_tokens": 4}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        with urllib.request.urlopen(request) as reply:
            text = json.load(reply)["choices"][0]["message"]["content"] or ""
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "More."}]
        note("agent")
    return len(text) % 2


def refused_agent(row, base_url, api_key):
    note("agent")
    urllib.request.urlopen(f"{base_url}/models")  # with no key
