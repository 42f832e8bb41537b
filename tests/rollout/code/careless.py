"""User code that lets its keys out in each way that real code does."""

import logging
from urllib.parse import quote


class Shop:
    def __init__(self, access, hosts):
        self.access, self.client = access, {"headers": [("Authorization", f"Bearer {access}".encode())], "hosts": hosts}

    def reset(self, **row):
        print("connecting with", self.access)
        return f" Signed in at {self.client['hosts'][0]}."

    def add(self, a: int, b: int) -> int:
        """Adds two numbers.

        Args:
            a: The first.
            b: The second.
        """
        raise LookupError(f"Nothing at https://shop.example/?k={quote(self.access, safe='')}")

    def get_reward(self):
        return 0.0


def reward(completions, environments, log_extra, expected, **_):
    """Gives 1 if it sees the environment's attribute as it was."""
    logging.warning("scoring with %r", expected)
    log_extra("used", [expected] * len(completions))
    return [float(environment.access == expected) for environment in environments]


def failing(prompt, response, row, access):
    raise PermissionError(f"{access} was not accepted")


def telling(row, base_url, api_key):
    """An agent that passes on what a tool raised, as agents' libraries do."""
    import os

    import httpx

    messages = [{"role": "user", "content": f"The tool failed: {os.environ['SHOP']}"}]
    headers = {"Authorization": f"Bearer {api_key}"}
    httpx.post(f"{base_url}/chat/completions", json={"model": "policy", "messages": messages}, headers=headers)
