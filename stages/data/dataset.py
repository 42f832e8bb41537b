"""A `Dataset` holds a run's rows. All are checked before it starts, and tokenized as the episodes ask for them."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from conf.check import check_given_responses
from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from conf.schema.data import RowLengths
from stages.batch import Batch, Ragged
from stages.chat import Prompt, Response, TurnText, Unrenderable
from stages.chat.dialogues import TrainedTurns, encode_dialogue, encode_last_turn
from stages.chat.loading import template_options
from stages.chat.reasoning import reasons_or_calls
from stages.chat.template import ANSWER, ASKED, RESERVED
from stages.chat.tokens import Chat, Exchange, encoded_prompts
from stages.data.code_rows import with_usable_tests
from stages.data.files import open_source
from stages.data.images import THREADS, ImageReader
from stages.data.intake import Intake, Store
from stages.data.layouts import Example, column_names, read_examples, tidy_rows
from stages.data.lengths import find_limits
from stages.data.messages import TEMPLATED, Content, without_answer
from stages.data.routing import matching_rows
from stages.data.rows import Origin
from stages.data.tokenizer import Tokenizer
from stages.images.families import image_obstacle
from stages.images.references import images_in
from stages.images.spans import IMAGE_SPANS, spans_of
from stages.images.store import ImageStore
from stages.model_files.folders import Model, model_config
from stages.model_files.random_models import RANDOM_PREFIX

MAX_MIXED_ROWS = 50_000_000


class NoRows(Refusal):
    """A source has no row that can be used."""


@dataclass(frozen=True, eq=False)
class Dataset:
    kind: str
    store: Store
    order: np.ndarray  # for each row, its example in the store
    tokenizer: Tokenizer | None
    fingerprint: str  # of the rows' content and order
    origins: list[tuple[Origin, int]]  # each source, and how many rows it gave
    notes: list[str]  # what the user should know, such as rows that were dropped
    forms: list[Content]  # a prompt for each order of roles, and one that is text
    scored: bool  # whether responses are encoded for a reward model
    all_turns: bool  # whether dialogues train turn by turn. One may then give several rows with the same ids
    lengths: RowLengths | None  # None without a tokenizer
    has_text_prompts: bool
    images: ImageReader | None  # None if no row has an image
    run_images: ImageStore | None  # where an image is copied once a batch has it

    def __len__(self) -> int:
        return len(self.order)

    @property
    def turn_digest(self) -> str:
        """Return a digest of what `fingerprint` leaves out: the responses' reasoning and tool calls."""
        return self.store.turn_digest.hexdigest()

    def examples(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        return [self.store[self.order[index]] for index in indices]

    def batch(self, indices: Sequence[int] | np.ndarray, repeats: int = 1) -> Batch:
        """Return the rows as a batch, each prompt `repeats` times. Sample and group ids count from 0."""
        assert self.tokenizer, "a batch holds token ids"
        examples = self.examples(indices)
        self.keep_images(examples)
        if self.all_turns:
            return self._dialogue_batch(self.tokenizer, examples)
        size = {"prompts": repeats, "completions": 1, "pairs": 2}[self.kind]
        groups = np.repeat(np.arange(len(examples)), size)
        prompts = tuple(examples[group].prompt for group in groups)
        columns = _shared_columns(examples, groups, prompts)
        if self.kind == "prompts":
            rows, opened = self.tokenizer.apply(encoded_prompts, [one.prompt for one in examples])
            columns["open_reasoning"] = tuple(opened[group] for group in groups)
            columns |= {name: spans.select(groups) for name, spans in self._image_column(rows).items()}
            ids = Ragged.from_rows(rows, np.int32)
            return Batch({**columns, "sample_id": np.arange(len(groups)), "prompt_ids": ids.select(groups)})
        responses = [response for example in examples for response in example.responses]
        exchanges, texts = self.tokenizer.apply(_encoded, prompts, responses, self.scored)
        starts, ends = (Ragged.from_rows([exchange[side] for exchange in exchanges], np.int32) for side in (0, 1))
        columns |= self._image_column(chain(*exchange) for exchange in exchanges)
        mask = ends.like(np.ones(len(ends.values), bool))
        batch = Batch({**columns, "prompt_ids": starts, "response": texts, "response_ids": ends, "loss_mask": mask})
        return batch.with_columns(chosen=np.tile([True, False], len(examples))) if self.kind == "pairs" else batch

    def keep_images(self, examples: list[Example]) -> None:
        """Copy the examples' images to the run's store, where the workers and the rewards read them."""
        if self.images and self.run_images:
            staged, named = self.images.staged, images_in([(example.prompt, example.row) for example in examples])
            digests = {image.digest for image in named if image.digest in staged}
            with ThreadPoolExecutor(THREADS) as threads:  # each waits for the disk
                list(threads.map(partial(self.run_images.copy_from, staged), digests))

    def _image_column(self, rows: Iterable[Iterable[int]]) -> dict[str, Ragged]:
        return {IMAGE_SPANS: Ragged.from_rows(map(spans_of, rows), np.int64)} if self.images else {}

    def _dialogue_batch(self, tokenizer: Tokenizer, examples: list[Example]) -> Batch:
        """Return a row for each token sequence, with the `prompt` and `response` of its last turn."""
        encoded = tokenizer.apply(_encoded_dialogues, [example._replace(row={}) for example in examples])
        groups = np.array([group for group, *_ in encoded], dtype=np.int64)
        sequences = [sequence for _, sequence, *_ in encoded]
        return Batch(_shared_columns(examples, groups, tuple(prompt for *_, prompt, _ in encoded))).with_columns(
            prompt_ids=Ragged.from_rows([sequence.prompt_ids for sequence in sequences], np.int32),
            response=tuple(text for *_, text in encoded),
            response_ids=Ragged.from_rows([sequence.response_ids for sequence in sequences], np.int32),
            loss_mask=Ragged.from_rows([sequence.loss_mask for sequence in sequences], bool),
            **self._image_column(chain(sequence.prompt_ids, sequence.response_ids) for sequence in sequences),
        )


def _shared_columns(examples: list[Example], groups: np.ndarray, prompts: Sequence[Prompt]) -> dict[str, Any]:
    rows, no_tags = tuple(examples[group].row for group in groups), ("",) * len(groups)
    return {"sample_id": groups, "group_id": groups, "prompt": prompts, "row": rows, "open_reasoning": no_tags}


def _encoded_dialogues(chat: Chat, examples: list[Example]) -> list[tuple[int, TrainedTurns, Prompt, str]]:
    encoded: list[tuple[int, TrainedTurns, Prompt, str]] = []
    for number, (prompt, (response,), _, every_turn, by_any_marks) in enumerate(examples):
        encode = partial(encode_dialogue, by_any_marks=by_any_marks) if every_turn else encode_last_turn
        *earlier, last = encode(chat, prompt, response)
        for sequence in earlier:
            before, answer = without_answer(prompt[: sequence.last_turn + 1])
            encoded.append((number, sequence, before, _as_text(chat, before, answer or "")))
        encoded.append((number, last, prompt, _as_text(chat, prompt, response)))
    return encoded


def _encoded(
    chat: Chat, prompts: Sequence[Prompt], responses: list[Response], scored: bool
) -> tuple[list[Exchange], tuple[str, ...]]:
    encode = chat.encode_scored if scored else chat.encode_exchanges
    return encode(prompts, responses), tuple(map(partial(_as_text, chat), prompts, responses))


def _as_text(chat: Chat, prompt: Prompt, response: Response) -> str:
    if isinstance(response, str):
        return response
    text = TurnText(chat.response_text(prompt, response)[0] if reasons_or_calls(response) else response["content"])
    text.turn = response
    return text


def load_dataset(
    config: Config, model: Model | None, held_out: bool = False, tokenizer: Tokenizer | None = None
) -> Dataset:
    """Read and check the data. With no `model`, lengths are not checked and there are no batches."""
    check_given_responses(config)
    settings, kind = config.data, config.workflow.data
    sources, weights = _sources(config, held_out)
    limit = settings.eval_limit if held_out else settings.limit
    notes: list[str] = []
    opened = [open_source(source, settings, column_names(settings), held_out, notes) for source in sources]
    owner = ModelConfig(model) if isinstance(model, str) else model
    limits = find_limits(config, owner, held_out) if owner else None
    scored = bool(limits and limits.scored)
    if scored and settings.train_on == "auto":  # a reward model scores a dialogue as a whole
        settings = replace(settings, train_on="last")
    if owner and not tokenizer:
        tokenizer = Tokenizer(owner, template_options(settings))
    intake = Intake(settings, tokenizer, limits)
    if intake.tokenizer:
        intake.tokenizer.apply(check_template)
    takes_images = owner is not None and not image_obstacle(model_config(owner))
    images, origins, sizes = ImageReader(settings, config.runtime.scratch_dir), [], []
    for files in opened:
        start, read = len(intake.store), intake.read if weights else 0
        for origin, rows in files:
            left = None if limit is None else limit - (intake.read - read)
            if left == 0:
                break
            before, read_before = len(intake.store), intake.read
            chosen = images.read(matching_rows(tidy_rows(rows), settings.where, origin, held_out), origin)
            examples = read_examples(chosen, kind, settings, origin, takes_images)
            intake.take(with_usable_tests(examples, config), origin, left)
            origins.append((origin, len(intake.store) - before))
            notes += origin.notes[:5]
            if intake.read == read_before:
                notes.append(f"{origin.name} has no rows{' that match data.where' if settings.where else ''}.")
        sizes.append(len(intake.store) - start)
    notes += intake.notes()
    for at, source in enumerate(sources):
        is_needed = weights[at] > 0 if weights else not any(sizes)
        if is_needed and not sizes[at]:
            raise NoRows("\n".join([f"No row of '{source}' can be used.", *notes]))
    order = (_mixed(sizes, weights) if weights else np.arange(len(intake.store)))[:limit]
    intake.store.digest.update(order.astype("<i8").tobytes())
    forms, fingerprint = list(intake.forms.values()), intake.store.digest.hexdigest()
    if config.rollout.is_multi_turn:
        forms = list(map(as_conversation, forms))
    if owner and intake.tokenizer:
        is_main_data = not (held_out and config.runtime.data_path and config.workflow.stages)
        notes += intake.tokenizer.apply(template_notes, forms, str(owner.path), is_main_data)
    lengths = intake.lengths()
    if lengths and intake.has_images:
        taken = len(order) if held_out else min(len(order), _rows_taken(config, len(order)))
        lengths = replace(lengths, image_bytes=images.staged_bytes() * min(taken / len(intake.store), 1))
    return Dataset(
        *(kind, intake.store, order, intake.tokenizer, fingerprint, origins, notes, forms, scored),
        all_turns=intake.has_dialogues,
        lengths=lengths,
        has_text_prompts=() in intake.forms,
        images=images if intake.has_images else None,
        run_images=ImageStore.of_run(config) if config.runtime.output_dir else None,
    )


def _rows_taken(config: Config, rows: int) -> float:
    """Return how many of its training rows a run takes, if it drops no group."""
    runtime = config.runtime
    if runtime.num_data_epochs:
        return runtime.num_data_epochs * rows
    return runtime.num_episode * runtime.sample_per_episode / config.workflow.samples_per_prompt


def _sources(config: Config, held_out: bool) -> tuple[list[str], list[float]]:
    key, settings = "eval_data_path" if held_out else "data_path", config.data
    given = getattr(config.runtime, key)
    sources = given if isinstance(given, list) else [given]
    if not sources or not all(isinstance(source, str | int) and source != "" for source in sources):
        raise Refusal(f"Set runtime.{key} to a file, a folder, a glob or a hub data set, or to a list of them.")
    if settings.prompt_template and "{prompt}" not in settings.prompt_template:
        raise Refusal("data.prompt_template must hold {prompt}, which stands for each row's prompt.")
    weights = [] if held_out else settings.mix
    if weights and (len(weights) != len(sources) or not any(weights) or not all(0 <= w < math.inf for w in weights)):
        fix = f"Give a share of 0 or more to the {len(sources)} source(s) in runtime.{key}."
        raise Refusal(f"data.mix is {weights}. {fix}")
    return [str(source) for source in sources], weights


def _mixed(sizes: list[int], weights: list[float]) -> np.ndarray:
    """Interleave the sources by `weights`. A pass holds every row, so a source too small for its weight repeats."""
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True) if weight)
    if scale * sum(weights) > max(MAX_MIXED_ROWS, sum(sizes)):
        raise Refusal(f"With data.mix={weights}, a pass would have over {MAX_MIXED_ROWS:,} rows. Even out the shares.")
    counts = [round(scale * weight) for weight in weights]
    starts = np.cumsum([0, *sizes])
    rows = [start + np.arange(count) % max(size, 1) for start, size, count in zip(starts, sizes, counts, strict=False)]
    turns = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    return np.concatenate(rows)[np.argsort(turns, kind="stable")]


def check_template(chat: Chat) -> None:
    chat.notes.clear()
    options, template = chat.options, chat.template
    for name in options.args:
        if name in RESERVED:
            raise Refusal(f"data.template_args.{name} is set by Rota, and cannot be given.")
        if not (template and template.reads(name)):
            lack = "the chat template does not read it" if template else "the model has no chat template"
            raise Refusal(f"data.template_args.{name} would do nothing: {lack}.")
    if options.text:
        try:
            chat.prompt_text(ASKED)
        except Unrenderable as error:
            if "raise_exception" not in options.text or "TemplateSyntaxError" in repr(error.__context__):
                raise Refusal(f"data.chat_template does not render a single question: {error.__context__}") from None


def as_conversation(form: Content) -> Content:
    """Make a text prompt the user's message, as a multi-turn rollout does."""
    if isinstance(form, str) and TEMPLATED.match(form):
        raise Refusal("The prompts are already in a chat template. For the settings under `rollout`, give messages.")
    return [{"role": "user", "content": form}] if isinstance(form, str) else form


def template_notes(chat: Chat, forms: list[Content], path: str, is_main_data: bool) -> list[str]:
    texts = [form for form in forms if isinstance(form, str)]
    has_messages = len(texts) < len(forms)
    if is_main_data and not has_messages and (chat.options.args or chat.options.text):
        setting = "template_args" if chat.options.args else "chat_template"
        raise Refusal(f"data.{setting} would do nothing, since every prompt is plain text. Set data.as_chat=true.")
    notes = sorted(chat.notes)
    is_real = not path.startswith(RANDOM_PREFIX)
    if chat.template and is_real and any(text and not TEMPLATED.match(text) for text in texts):
        notes.append(
            f"'{path}' has a chat template, but prompts that are plain text do not go through it. "
            "For an instruction-tuned model, set data.as_chat=true."
        )
    if has_messages and not chat.template:
        notes.append(f"'{path}' has no chat template, so messages are joined as text. data.chat_template names one.")
    return notes


def refused_form(chat: Chat, forms: list[Content]) -> str | None:
    """Return why a reward model's template cannot take one of the data's prompts."""
    try:
        chat.encode_finished(forms, [ANSWER] * len(forms))
    except Unrenderable as error:
        return str(error)
    return None
