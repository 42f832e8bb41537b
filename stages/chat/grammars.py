"""A grammar forces a reply to be JSON or a tool call, in the form that the model's own chat template gives those.

Grammars are llguidance's, which SGLang has too. Each ends with the turn's stop token, so that both samplers allow
the same tokens, whatever they take for EOS.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from stages.chat import Message, row_fields
from stages.chat.reasoning import TAGS, left_open
from stages.chat.schemas import JSON_TYPES, Schema, alternatives, dereferenced, of_property
from stages.chat.template import ANSWER, ASKED, CALL, TOOL, VALUE
from stages.chat.tokens import Chat

if TYPE_CHECKING:  # llguidance is imported where it is used, since `make gpu-check` runs without it
    from llguidance import LLTokenizer

FIRST_KEY, SECOND_KEY, NUMBER = "rota_a", "rota_b", 7357  # of the call by which a template shows its format
AS_JSON = re.compile(rf'\{{\s*"{FIRST_KEY}":\s*"{VALUE}",\s*"{SECOND_KEY}":\s*{NUMBER}\s*\}}')
ONE_BY_ONE = re.compile(rf"(.*){FIRST_KEY}(.*){VALUE}(.*){SECOND_KEY}(.*){NUMBER}(.*)", re.DOTALL)
ANCHORS = re.compile(r"(\^?)(.*?)((?<!\\)\$|)", re.DOTALL)
# With free whitespace, a policy could fill its turn with that.
SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ANY_TEXT = "/(?s:.*)/"
# These keywords tie a tool's arguments to each other.
ACROSS_ARGUMENTS = (
    *("anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "dependencies", "patternProperties", "propertyNames"),
)


class Unconstrainable(Exception):
    """No grammar can force what a request asks for."""


@dataclass(frozen=True)
class Constraint:
    """A reply must be JSON of `schema`, or a call of one of `tools`. With both it may be either."""

    schema: Schema | None = None
    tools: Sequence[Schema] = ()  # each has a `name`, and perhaps `parameters`


class Matcher:
    """A `Matcher` follows one reply through a grammar."""

    def __init__(self, chat: Chat, grammar: str) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(_vocabulary(chat), grammar, log_level=0)

    def mask(self, width: int) -> np.ndarray:
        """Return whether each of a model's `width` tokens may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise ValueError(f"the grammar of a request cannot go on: {self._matcher.get_error().splitlines()[0]}")
        return np.unpackbits(bits, count=width, bitorder="little").astype(bool)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


def grammar_for(chat: Chat, messages: Sequence[Message], constraint: Constraint) -> str:
    """Return the grammar of the reply to `messages`, or raise `Unconstrainable`."""
    from llguidance import LLMatcher

    rules = _Rules(chat, messages[0])
    try:
        replies = [rules.call(tool) for tool in constraint.tools]
    except (TypeError, AttributeError, LookupError) as error:
        raise Unconstrainable(f"a tool's `parameters` are no JSON schema ({error})") from error
    if constraint.schema is not None:
        replies.append(rules.answer(constraint.schema))
    grammar = "\n".join([f"start: {' | '.join(replies)}", *rules.named])
    is_error, problems = LLMatcher.validate_grammar_with_warnings(grammar, _vocabulary(chat))
    if is_error:
        raise Unconstrainable(re.sub(r"^at \d+\(\d+\): ", "", problems[0].splitlines()[0]))
    return grammar


class _Rules:
    """`_Rules` renders replies with placeholders, and puts rules of a grammar in their places."""

    def __init__(self, chat: Chat, first: Message) -> None:
        self._chat, self.named = chat, list[str]()
        self._asked = [ASKED[0] | row_fields([first])]
        added = chat.tokenizer.get_added_vocab()
        self._special = {text: token for text, token in added.items() if _vocabulary(chat).is_special_token(token)}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._at_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def answer(self, schema: Schema) -> str:
        opening, _, closing = self._rendered({"content": ANSWER}).partition(ANSWER)
        return f"{self._opening(opening)} {self._json(schema)} {self._literal(closing)}"

    def call(self, tool: Schema) -> str:
        given = tool.get("parameters") or {}
        schema = {"type": "object"} | dereferenced(given, given)
        tying = [keyword for keyword in ACROSS_ARGUMENTS if keyword in schema]
        if not tying:
            schema.setdefault("additionalProperties", False)
        text = self._rendered_call(tool["name"], {FIRST_KEY: VALUE, SECOND_KEY: NUMBER})
        if arguments := AS_JSON.search(text):
            opening, closing = text[: arguments.start()], text[arguments.end() :]
            return f"{self._opening(opening)} {self._json(schema)} {self._literal(closing)}"
        if tying:
            raise Unconstrainable(f"the chat template writes each argument by itself, so `{tying[0]}` cannot tie them")
        calls = self._calls_by_keywords(text, schema)
        if not schema.get("required"):
            calls.append(self._opening(self._rendered_call(tool["name"], {})))
        return " | ".join(calls)

    def _calls_by_keywords(self, text: str, schema: Schema) -> list[str]:
        """Return a call for each argument that may come first, where the format has tags or is Python's."""
        parts = ONE_BY_ONE.fullmatch(text)
        quote = parts[2].removeprefix(parts[4]) if parts else None
        if not parts or quote not in ("", '"', "'"):
            raise Unconstrainable("the chat template writes a call's arguments neither as JSON, in tags nor as Python")
        opening, _, between, assignment, closing = parts.groups()
        end_tag = re.match(r"\s*</\w+>|", between)[0]  # type: ignore[index]
        between, closing = between.removeprefix(quote + end_tag), closing.removeprefix(end_tag)
        required, arguments = schema.get("required", ()), {}
        for key in schema.get("properties") or ():
            value = self._json(of_property(schema, key)) if quote else self._tagged(schema, key, end_tag)
            arguments[key] = f"{self._literal(key + assignment)} {value}"
        calls, keys = [], list(arguments)
        for number, first in enumerate(keys):
            later = [f"({self._literal(between)} {arguments[key]}){'?' * (key not in required)}" for key in keys]
            calls.append(
                " ".join([self._opening(opening), arguments[first], *later[number + 1 :], self._literal(closing)])
            )
            if first in required:
                break
        return calls

    def _tagged(self, schema: Schema, key: str, end: str) -> str:
        """Return a rule for an argument between tags and then `end`. There a string has no quotes."""
        options, own = alternatives(schema["properties"][key], schema), of_property(schema, key)
        rules = [self._unquoted(one, end) for one in options if one.get("type") == "string"]
        if rules:
            own["allOf"].append({"type": [name for name in JSON_TYPES.values() if name != "string"]})
        if len(rules) < len(options):
            rules.append(f"{self._json(own)} {self._literal(end)}")
        return f"({' | '.join(rules)})"

    def _unquoted(self, schema: Schema, end: str) -> str:
        """Return a rule for a string of `schema` with no quotes, and then `end`."""
        from llguidance import regex_to_lark

        if "const" in schema:
            return self._literal(schema["const"] + end)
        if "format" in schema:
            raise Unconstrainable(f"a string between tags takes a `pattern`, but not the `format` {schema['format']!r}")
        if not schema.keys() & {"pattern", "minLength", "maxLength"}:
            return self._text(end)
        # A schema's pattern may match anywhere, and llguidance's must match the whole text.
        start, pattern, stop = ANCHORS.fullmatch(schema.get("pattern", "")).groups()  # type: ignore[union-attr]
        whole = f"{'' if start else '(?s:.*)'}({pattern}){'' if stop else '(?s:.*)'}"
        length = f"(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
        text = f"/{regex_to_lark(whole, 'dw')}/ & /{length}/ & ~/(?s:.*)<(\\/|parameter|arg_)(?s:.*)/"
        plain_end, *special_end = self._at_special.split(end)
        terminal = self._named(f": ({text}) {json.dumps(plain_end)}", "TEXT")
        return f"{terminal} {self._literal(''.join(special_end))}"

    def _opening(self, text: str) -> str:
        """Return `text` as a rule, in which the model may reason where the template has left the reasoning empty."""
        left = left_open(self._chat.prompt_text(self._asked))
        tags = left or next((tags for tags in TAGS if tags.opening in text and tags.closing in text), None)
        if not tags:
            return self._literal(text)
        before, found, after = text.partition(tags.closing)
        opening = before.rstrip() if found else ""
        return f"{self._literal(opening)} {self._text(tags.closing)} {self._literal(after if found else text)}"

    def _text(self, end: str) -> str:
        """Return a rule for any text and then `end`."""
        plain_end = self._at_special.split(end)[0]
        if plain_end != end:  # plain text never has a special token, so that ends it
            return f"{self._named(f': {ANY_TEXT}')} {self._literal(end.lstrip())}"
        return self._named(f"[lazy]: {ANY_TEXT} {json.dumps(end)}")

    def _json(self, schema: Schema) -> str:
        return self._named(f": %json {json.dumps(schema | {'x-guidance': SPACING})}")

    def _named(self, definition: str, kind: str = "part") -> str:
        """Return the name of a new rule, or of a new terminal if `kind` is in capitals."""
        name = f"{kind}_{len(self.named)}"
        self.named.append(name + definition)
        return name

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._at_special.split(text))
        return " ".join(f"<[{self._special[one]}]>" if one in self._special else json.dumps(one) for one in pieces)

    def _rendered_call(self, name: str, arguments: dict[str, Any]) -> str:
        call = CALL | {"function": {"name": TOOL, "arguments": arguments}}
        return self._rendered({"content": "", "tool_calls": [call]}).replace(TOOL, name)

    def _rendered(self, turn: Message) -> str:
        """Return the text of an assistant's turn up to its stop token."""
        text, stops = (
            "".join(self._chat.response_text(self._asked, {"role": "assistant", **turn})),
            self._chat.stop_texts(),
        )
        end = min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None)
        return text[:end] if end else text + self._chat.tokenizer.eos_token


@lru_cache(maxsize=4)
def _vocabulary(chat: Chat) -> "LLTokenizer":
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(chat.tokenizer, eos_token=chat.stop_ids)
    except ValueError as error:
        raise Unconstrainable(f"llguidance cannot read the model's tokenizer: {error}") from None
