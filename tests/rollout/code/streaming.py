import openai
import openai.resources.chat  # the client would import it in each rollout


def streamed(row, base_url, api_key):
    """Gives the length of the text, and `whole` that of the same request with no stream."""
    return sum(len(chunk.choices[0].delta.content or "") for chunk in _ask(row, base_url, api_key, stream=True))


def whole(row, base_url, api_key):
    return len(_ask(row, base_url, api_key).choices[0].message.content)


def _ask(row, base_url, api_key, **fields):
    create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    return create(model="policy", messages=[{"role": "user", "content": "Go."}], max_tokens=60, stop="Q", **fields)
