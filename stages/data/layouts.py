"""A `ColumnLayout` finds the columns that hold the prompt and the responses, and makes each row an `Example`."""

import math
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from conf.errors import Refusal
from conf.schema.data import DataConfig
from stages.chat import Response, as_turn, content_of, is_switched_off, parsed_literal
from stages.chat.dialogues import trained_turns
from stages.data import messages
from stages.data.arrow import JsonObject
from stages.data.image_places import as_dialogue, listed_images, require_own_images, with_images
from stages.data.images import MARKER, RowWithImages
from stages.data.messages import Content, as_content, as_text
from stages.data.rows import BadRow, Origin, Rows, folded, without_nulls
from stages.data.tables import NUMBER, cell_value

# In order of precedence. Two names of one rank in a file are ambiguous.
DIALOGUES = ("messages", "conversations", "conversation", "context_messages")
PROMPTS = (("prompt",), (*DIALOGUES, "instruction", "question", "query", "problem"), ("input",), ("text",))
RESPONSES = (("completion",), ("response", "output"), ("solution",), ("answer",), ("chosen",), ("messages",))
OTHERS = ("rejected", "system", "history", "tools", "context", "score", "label", "ground_truth", "reward_model")
# The sides of a pair in LLaMA-Factory's and ms-swift's files.
OTHER_SIDES = (
    *(("chosen_messages", "rejected_messages"), ("messages", "rejected_messages")),
    *(("response", "rejected_response"), ("messages", "rejected_response")),
)
COLUMNAR = ("Parquet", "Arrow", "hub data set")
KNOWN = frozenset(chain(*PROMPTS, *RESPONSES, OTHERS))


class Example(NamedTuple):
    prompt: Content
    responses: tuple[Response, ...]  # none, a completion, or the chosen and the rejected one
    row: dict[str, Any]  # the other columns
    every_turn: bool = False  # whether the assistant's turns in `prompt` are trained on too
    by_any_marks: bool = False  # whether the template's marks are followed even where they leave out a part of a turn


def column_names(settings: DataConfig) -> frozenset[str]:
    """Return the names by which a header is recognized."""
    named = [settings.prompt_key, settings.response_key, settings.chosen_key, settings.rejected_key, settings.pair_by]
    return KNOWN - set(OTHERS) | {folded(name) for name in named if name and not name.isdigit()}


def tidy_rows(rows: Rows) -> Rows:
    """Yield each row that is not blank as a dict, or as a `BadRow`."""
    return ((line, row) for line, value in rows if (row := _as_row(value)))


def read_examples(
    tidy: Rows, kind: str, settings: DataConfig, origin: Origin, takes_images: bool = False
) -> Iterator[tuple[int, Any]]:
    """Yield each of `tidy_rows` with its line, as an `Example` or a `BadRow`. The first rows decide the layout.

    If the model `takes_images`, a marker asks for one, even in a file that has none.
    """
    first = list(islice(tidy, 200))
    sample = [row for _, row in first if isinstance(row, dict)]
    if not sample:
        yield from chain(first, tidy)
        return
    layout = ColumnLayout(sample, kind, settings, origin, takes_images)
    for line, row in layout.paired(chain(first, tidy)) if layout.pair_by else chain(first, tidy):
        try:
            yield line, row if isinstance(row, BadRow) else layout.example(row)
        except BadRow as error:
            yield line, error


class ColumnLayout:
    def __init__(
        self, sample: list[dict[str, Any]], kind: str, settings: DataConfig, origin: Origin, takes_images: bool
    ) -> None:
        self.kind, self.settings, self.origin = kind, settings, origin
        self.expects_images = takes_images and settings.image_key != ""
        self.columns = list(dict.fromkeys(name for row in sample for name in row))
        self._filled = [name for name in self.columns if any(row.get(name) not in (None, "") for row in sample)]
        self.prompt = self._column("prompt_key", PROMPTS) or self._only_text_column(sample)
        self.response = self._column("response_key", RESPONSES) if kind == "completions" else None
        self.pair_by = self._column("pair_by") if kind == "pairs" else None
        self.sides: tuple[str, ...] = ()
        self.ranked = kind == "pairs" and any(isinstance(row.get("response"), list) for row in sample)
        self.ranked = self.ranked and "score" in self.columns
        if self.pair_by:
            self.response = self._column("response_key", RESPONSES)
            if self.response in (None, self.prompt):  # whole texts
                self.prompt, self.response = None, self.response or self.prompt
            if not self.response:
                raise self._refusal("has no column that is known to hold a response", "data.response_key")
        elif not self.ranked and (kind == "pairs" or not (self.prompt or self.response)):
            self.sides = self._side_columns()
            if len(self.sides) < 2 and kind == "pairs":
                fix = "data.chosen_key and data.rejected_key, or data.pair_by and data.prefer,"
                raise self._refusal(f"lacks the columns {settings.chosen_key!r} and {settings.rejected_key!r}", fix)
            if len(self.sides) < 2:
                raise self._refusal("has no column that is known to hold the prompt", "data.prompt_key")
        is_whole = self.prompt == "text" or any(isinstance(row.get(self.prompt or ""), list) for row in sample)
        if kind == "completions" and not (self.response or is_whole):
            raise self._refusal("has no column that is known to hold the completion", "data.response_key")
        self.alpaca = self.prompt == "instruction"
        self.has_images = any(isinstance(row, RowWithImages) for row in sample)
        is_chat = self.has_images or self.alpaca or settings.as_chat or settings.system_prompt
        self._has_bare_text = not is_chat and any(isinstance(_get(row, self.prompt), str) for row in sample)
        if self.sides and self.sides[0] == self.prompt:  # the dialogue ends with the chosen response
            self.prompt = None
        style = " (Alpaca)" if self.alpaca else ""
        parts = [f"prompt in {self.prompt!r}{style}" if self.prompt else "no prompt column"]
        parts += [f"response in {name!r}" for name in (self.response, *self.sides) if name]
        parts += ["responses ranked by 'score'"] if self.ranked else []
        origin.layout = ", ".join([*parts, "with images"] if self.has_images else parts)

    def example(self, row: dict[str, Any]) -> Example:
        messages.require_no_audio_or_video(row, "it")
        given = row
        if self.origin.format in COLUMNAR:
            row = without_nulls(row, spared=JsonObject)  # a column's type gives every row the keys of all rows
        prompt = self._prompt(row)
        responses: tuple[Response, ...] = ()
        rest = {name: value for name, value in given.items() if name != self.prompt}
        every_turn = False
        if self.pair_by or self.ranked or self.sides:
            prompt, *sides = messages.split_pair(messages.without_answer(prompt)[0], *self._sides(row))
            responses = tuple(sides) if self.kind == "pairs" else ()
        else:
            if self.response in (None, self.prompt):
                prompt = self._dialogue(prompt)
            prompt, answer = messages.without_answer(prompt)
            if self.kind == "completions":
                given_turns = 0 if isinstance(prompt, str) else len(prompt)
                is_apart = bool(self.response and (answer is None or self.settings.response_key))
                prompt, completion = self._completion(prompt, answer, row, is_apart)
                prompt, every_turn = self._with_trained_turns(prompt, given_turns if is_apart else 0)
                responses = (completion,)
                if every_turn and isinstance(prompt, list):
                    messages.require_whole_weights([prompt[at] for at in trained_turns(prompt)])
                messages.require_whole_weights([as_turn(completion)])
            elif answer is not None:
                rest.setdefault("completion", content_of(answer) or answer)
        has_images = self.has_images or isinstance(given, RowWithImages)
        if has_images and self._has_bare_text:
            raise Refusal(
                f"{self.origin.name} begins with text prompts, which go through no chat template, and has images only "
                "later, which need one. Set data.as_chat=true."
            )
        is_blank = isinstance(prompt, str) and not (prompt.strip() or self.settings.prompt_template)
        if is_blank and listed_images(given) and self.prompt and not responses:
            raise BadRow(f"it has no prompt in {self.prompt!r} (for an image alone, write {MARKER} there)")
        if has_images:
            prompt = as_dialogue(prompt, given)
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        if not (responses or text.strip() or listed_images(given)):
            raise BadRow(f"it has no prompt in {self.prompt!r}" if self.prompt else "its two sides share no prompt")
        prompt = messages.with_settings(prompt, row, self.settings)
        if has_images or self.expects_images:
            prompt = with_images(prompt, given)
        require_own_images(prompt, responses, given)
        return Example(prompt, responses, rest, every_turn, by_any_marks=self.settings.train_on == "all")

    def paired(self, rows: Rows) -> Rows:
        """Yield the best row of each group, with its response as `chosen` and the worst row's as `rejected`."""
        name, _, wanted = (self.settings.prefer or "").partition(":")
        column = self._find(name)
        if not column:
            raise self._refusal("needs a column that tells which row is preferred", "data.prefer=COLUMN[:VALUE]")
        groups: dict[str, list[tuple[float, int, dict[str, Any]]]] = {}
        for line, row in rows:
            try:
                if isinstance(row, BadRow):
                    raise row
                key = as_text(_get(row, self.pair_by), str(self.pair_by)).strip()
                if not key:
                    raise BadRow(f"it has no {self.pair_by!r}")
                value = _get(row, column)
                rank = float(folded(value) == folded(wanted)) if wanted else _number(value, column)
                groups.setdefault(key, []).append((rank, line, row))
            except BadRow as error:
                yield line, error
        for key, group in groups.items():
            (high, line, best), (low, _, worst) = (pick(group, key=lambda one: one[0]) for pick in (max, min))
            if high == low:
                yield line, BadRow(f"{column!r} prefers none of the {len(group)} row(s) with {self.pair_by} {key!r}")
            elif _get(best, self.prompt) != _get(worst, self.prompt) or listed_images(best) != listed_images(worst):
                yield line, BadRow(f"the rows with {self.pair_by} {key!r} have different prompts")
            else:
                pair = copy(best)
                pair |= {"chosen": _get(best, self.response), "rejected": _get(worst, self.response)}
                yield line, pair

    def _prompt(self, row: dict[str, Any]) -> Content:
        prompt = as_content(_get(row, self.prompt), self.prompt or "")
        history = row.get("history") or []
        if isinstance(history, str) and history.lstrip().startswith("["):  # a table's cell
            history = parsed_literal(history)
        is_pairs = isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)
        if not isinstance(prompt, str) or not (self.alpaca or (prompt and history and is_pairs)):
            return prompt
        if not is_pairs:
            raise BadRow("'history' is not a list of [instruction, response]")
        if self.alpaca:
            prompt = "\n".join(filter(None, [prompt, as_text(row.get("input") or row.get("context"), "input")]))
        turns = [as_text(text, "history") for text in chain(*history)] + [prompt]
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]

    def _side_columns(self) -> tuple[str, ...]:
        named = self.settings.chosen_key, self.settings.rejected_key
        for names in [named, *OTHER_SIDES] if named == ("chosen", "rejected") else [named]:
            found = tuple(filter(None, map(self._find, names)))
            if len(found) == 2:
                return found
        return ()

    def _dialogue(self, content: Content) -> Content:
        is_whole = self.kind == "completions" and self.settings.train_on != "last"
        return messages.up_to_last_trained_turn(content) if is_whole else content

    def _with_trained_turns(self, prompt: Content, given_turns: int) -> tuple[Content, bool]:
        """Return the prompt, and whether its turns are trained on. The first `given_turns` had their own column."""
        if self.settings.train_on != "auto" or isinstance(prompt, str):
            return prompt, self.settings.train_on == "all"
        context = given_turns if self.prompt in ("prompt", "context_messages", "input") else 0
        turns = trained_turns(prompt)
        if not turns or turns[-1] < context:
            return prompt, False
        given = [one | {"weight": 0} if one["role"] == "assistant" else one for one in prompt[:context]]
        return [*given, *prompt[context:]], True

    def _sides(self, row: dict[str, Any]) -> tuple[Content, Content]:
        if self.ranked:
            texts, scores = row.get("response"), row.get("score")
            if not (isinstance(texts, list) and isinstance(scores, list) and len(texts) == len(scores) > 1):
                raise BadRow("'response' and 'score' are not lists of one length, of two or more")
            numbers = [_number(score, "score") for score in scores]
            if max(numbers) == min(numbers):
                raise BadRow("all its responses have the same score")
            values = [texts[numbers.index(pick(numbers))] for pick in (max, min)]
        else:
            values = [_get(row, side) for side in self.sides or ("chosen", "rejected")]
        chosen, rejected = as_content(values[0], "chosen"), as_content(values[1], "rejected")
        if not chosen or not rejected:
            raise BadRow(f"it has no {'rejected' if chosen else 'chosen'} response")
        if self.sides and self.sides[0] in DIALOGUES and self.sides[1] == "rejected_response":
            ending = rejected if isinstance(rejected, list) else [as_turn(rejected)]
            rejected = messages.as_messages(chosen)[:-1] + ending
        return chosen, rejected

    def _completion(
        self, prompt: Content, answer: Response | None, row: dict[str, Any], is_apart: bool
    ) -> tuple[Content, Response]:
        for name in ("label", "kto_tag"):
            if self.response != name and folded(row.get(name)) == "false":
                raise BadRow(f"its {name!r} is false, which marks a completion not to learn")
        if row.get("label") in (0, "0") and "completion" in row and not self.settings.response_key:
            raise BadRow(
                "its 'label' is 0, which TRL takes for a completion not to learn "
                "(if it means something else, set data.response_key=completion)"
            )
        if self.response and is_apart:
            response = self._dialogue(as_content(_get(row, self.response), self.response))
            prompt, answer = messages.split_exchange(prompt, response)
        elif self.prompt == "text" and isinstance(prompt, str):
            prompt, answer = "", prompt
        if not answer:
            raise BadRow(f"it has no completion in {self.response or self.prompt!r}")
        if switch := is_switched_off(answer):
            raise BadRow(f"its last turn has {switch!r} off, which marks a turn not to learn")
        return prompt, answer

    def _column(self, setting: str, ranks: tuple[tuple[str, ...], ...] = ()) -> str | None:
        named = getattr(self.settings, setting)
        if named and self.origin.format != "text":
            column = self._find(named)
            if not column:
                raise self._refusal(f"has no column {named!r}", f"data.{setting}")
            return column
        for names in ranks:
            found = [name for name in names if name in self._filled]
            if len(found) > 1:
                raise self._refusal(f"is ambiguous between {' and '.join(map(repr, found))}", f"data.{setting}")
            if found:
                return found[0]
        return None

    def _find(self, name: str) -> str | None:
        by_name = {folded(column): column for column in self.columns}
        outer, dot, inner = name.partition(".")
        if folded(name) in by_name:
            return by_name[folded(name)]
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            if self.origin.format in ("CSV", "TSV") and self.settings.header is None:
                self.origin.notes.append(f"{self.origin.name}: its first row was taken for a header (data.header).")
            return self.columns[int(name) - 1]
        return f"{by_name[folded(outer)]}.{inner}" if dot and folded(outer) in by_name else None

    def _only_text_column(self, sample: list[dict[str, Any]]) -> str | None:
        """Return the one column of text in a table that has no header and otherwise holds numbers."""
        texts = [name for name in self._filled if not all(NUMBER.fullmatch(str(row.get(name, 0))) for row in sample)]
        return texts[0] if len(texts) == 1 and all(map(str.isdigit, self.columns)) else None

    def _refusal(self, cause: str, setting: str) -> Refusal:
        listed = ", ".join(repr(name[:40]) for name in self.columns[:40])
        is_table = self.origin.format in ("CSV", "TSV")
        table = " For no header, add data.header=false; for whole lines, data.format=text." if is_table else ""
        return Refusal(f"{self.origin.name} {cause}. Its columns are {listed}.\nSet {setting} to decide.{table}")


def _as_row(value: Any) -> Any:
    if isinstance(value, dict):
        names = _tidy_names(tuple(value))
        row = dict(zip(names, value.values(), strict=True)) if names else value
        texts = [name for name in (*DIALOGUES, "prompt") if isinstance(row.get(name), str)]
        row = row | {name: cell_value(name, row[name]) for name in texts}  # as a table, any file may hold them as JSON
        return row if any(cell is not None and cell != "" for cell in row.values()) else None
    if isinstance(value, BadRow) or value is None:
        return value
    if isinstance(value, str | list):
        column = "text" if isinstance(value, str) else "messages"
        return {column: value} if value else None
    return BadRow(f"it holds only {value}, where an object or a text should be")


@lru_cache(maxsize=256)
def _tidy_names(names: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return the names with the known ones in lower case, or None if nothing changes or two would collide."""
    tidy = tuple(folded(name) if folded(name) in KNOWN else name.strip() for name in names)
    return tidy if tidy != names and len(set(tidy)) == len(tidy) else None


def _get(row: dict[str, Any], column: str | None) -> Any:
    if not column:
        return None
    if column in row:
        return row[column]
    value: Any = row
    for part in column.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _number(value: Any, column: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not math.isnan(float(value)):
            return float(value)
    raise BadRow(f"{column!r} holds {str(value)[:40]!r}, where a number should be")
