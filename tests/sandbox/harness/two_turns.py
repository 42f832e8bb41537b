"""A harness on the standard library alone, which asks for two short turns."""

import json
import os
import sys
from urllib.request import Request, urlopen

headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
messages = [{"role": "user", "content": sys.argv[1]}]
for _ in range(2):
    body = json.dumps({"model": "policy", "messages": messages, "max_tokens": 4}).encode()
    reply = json.load(urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)))
    messages += [reply["choices"][0]["message"], {"role": "user", "content": "Go on."}]
