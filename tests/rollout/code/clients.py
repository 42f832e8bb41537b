"""User code that lets the errors of its own HTTP client escape."""

import os
import urllib.request

import httpx
import openai
import openai.resources.chat
import requests


def _post(query, client="httpx", url=None):
    url, body = url or os.environ["SERVICE_URL"], {"response": query}
    if client == "requests":
        reply = requests.post(url, json=body, proxies={"http": None}, timeout=30)
        return reply.raise_for_status()
    if client == "urllib":
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(url, f'{{"response": "{query}"}}'.encode()).close()
    if client == "openai":
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0).post("", cast_to=httpx.Response, body=body)
    return httpx.post(url, json=body, trust_env=False).raise_for_status()


def search(query: str, client: str = "httpx", url: str = "") -> str:
    """Searches.

    Args:
        query: For what.
        client: With which library.
        url: Where.
    """
    _post(query, client, url)
    return "found"


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    _post("sum")
    return a + b


class Remote:
    def reset(self, seed=None):
        self.steps = 0
        return "Go.", {}

    def step(self, action):
        self.steps += 1
        try:
            _post(action)
        except httpx.HTTPError as error:
            raise RuntimeError("The game is away.") from error
        return "", self.steps, True, False, {}


def agent(row, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    reply = client.chat.completions.create(model="policy", messages=[{"role": "user", "content": "Go."}])
    _post(reply.choices[0].message.content, "openai")
    return 1
