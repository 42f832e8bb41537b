"""This module loads a rollout's tools, environment or agent before launch, and holds them against the model."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain

from conf.errors import Refusal
from conf.schema import Config
from conf.schema.data import RowLengths
from conf.tasks import each_task, naming_task
from flows.launch.images import rollouts_may_show_images
from flows.launch.run_data import DataSets, RunData, each_example, lengths_of, lengths_of_all, tokenizer_owner
from flows.launch.sandboxes import check_harbor
from flows.plan.estimates.rollouts import spare_bytes
from flows.plan.types import Plan
from flows.process.environment import keep_off_the_proxy
from flows.runtime.inputs import MultiTurn
from stages.chat import Unrenderable
from stages.chat.loading import template_options
from stages.chat.template import ASKED
from stages.data.dataset import Dataset
from stages.data.lengths import find_limits, token_models
from stages.data.tokenizer import Tokenizer
from stages.model_files.folders import folder_at_hand, is_on_hub
from stages.ops.converse import ROLLOUT_SCORE
from stages.rollout import encoding
from stages.rollout.processes import UserCode
from stages.rollout.seats import Load

log = logging.getLogger("rota")


@contextmanager
def multi_turn(config: Config, plan: Plan, data: RunData) -> Iterator[MultiTurn | None]:
    if not config.is_multi_turn:
        yield None
        return
    settings = each_task(config)
    with ExitStack() as stack:
        turns = MultiTurn({}, {task: sets.tokenizer for task, sets in data.tasks.items()})
        for task, sets in data.tasks.items():
            if not settings[task].rollout.is_multi_turn:
                continue
            with naming_task(config, task):
                code = turns.codes[task] = stack.enter_context(_loaded(settings[task], plan, task))
                _check_template(settings[task], code, turns.tokenizers[task])
                _check_environment_names(code, sets)
                _check_harness(settings[task], sets)
                check_harbor(settings[task], chain.from_iterable(map(each_example, sets.by_setting().values())))
            if code.described.why_imported:
                reason = code.described.why_imported
                log.info("The code of `rollout` %s as it is imported, so each rollout imports it anew.", reason)
        try:
            yield turns
        finally:
            for pools in turns.paused:
                pools.close()


def leave_room_for_the_models(turns: MultiTurn, plan: Plan) -> None:
    """Bound the rollouts of all tasks together by what the plan leaves of each node."""
    load = Load(partial(spare_bytes, plan.estimate.reserve))
    own = next((node for node in plan.hardware.machines if not node.id), None)
    for task, code in turns.codes.items():
        code.use(own or code.places.by_node[""].node, load)
        room = code.places.by_node[""].room
        if room.bound != "rollout.concurrency":
            of_task = task and f" of '{task}'"
            log.info("On this node the rollouts%s run %d at a time, for its %s.", of_task, room.running, room.bound)


def check_user_code(config: Config, plan: Plan) -> None:
    """Check the code for `flows.plan`, and the template too if the model's files are here."""
    for task, alone in each_task(config).items():
        if not alone.rollout.is_multi_turn:
            continue
        owner = tokenizer_owner(plan).settings
        with naming_task(config, task), _loaded(alone, plan, task) as code:
            if owner.path and (not is_on_hub(owner) or folder_at_hand(owner)):
                _check_template(alone, code, Tokenizer(owner, template_options(alone.data)))


@contextmanager
def _loaded(config: Config, plan: Plan, task: str) -> Iterator[UserCode]:
    if config.rollout.has_agent:
        _require_an_address(config.rollout.host)
    with closing(UserCode(config)) as code:
        if code.described.style == "gym" and code.described.tools:
            raise Refusal(
                "An environment in Gymnasium's style takes each turn as its action, so rollout.tools and "
                "rollout.mcp_servers would do nothing."
            )
        stages = [node.stage for node in plan.graphs["train"].values()]
        is_scored = any(stage.reads.get("score") == "score" for stage in stages)
        sums = [stage.args.get("by_task", {}).get(task, stage.args.get("weights", ())) for stage in stages]
        if is_scored and [ROLLOUT_SCORE] in map(list, sums) and not code.described.has_reward:
            raise Refusal("Nothing gives a reward. Set models.reward.function, or add `get_reward` to an environment.")
        yield code


def with_tools(config: Config, data: RunData, codes: Mapping[str, UserCode]) -> RowLengths:
    """Return the rows' lengths with what a rollout adds to each prompt, so that no response has less room for it."""
    settings, measured = each_task(config), []
    for task, sets in data.tasks.items():
        with naming_task(config, task):
            measured.append(_with_tools(settings[task], sets, codes[task]) if task in codes else lengths_of(sets))
    return replace(lengths_of_all(measured), expects_images=rollouts_may_show_images(config))


def _with_tools(config: Config, sets: DataSets[Dataset], code: UserCode) -> RowLengths:
    lengths = lengths_of(sets)
    bare, added = _prompt_overhead(code, sets.tokenizer)
    if any(rows.has_text_prompts for rows in sets.by_setting().values()):  # they were measured without the template
        added += bare
    unlimited = replace(config, data=replace(config.data, max_prompt_tokens=None))
    prompt, positions = lengths.prompt + added, find_limits(unlimited, token_models(config)[0], False).whole
    if prompt >= positions:
        raise Refusal(
            f"With the tools' descriptions, {lengths.longest_row or 'the longest prompt'} has {prompt} tokens, which "
            f"leave no room in the model's {positions} positions. Name fewer tools, or set data.max_prompt_tokens."
        )
    return replace(lengths, prompt=prompt, sample=prompt, mean_prompt=(lengths.mean_prompt or 0) + added)


def _prompt_overhead(code: UserCode, tokenizer: Tokenizer) -> tuple[int, int]:
    """Return the tokens of a short question in the template, and those that the tools' descriptions add."""
    tools = code.described.tools
    try:
        bare = len(tokenizer.apply(encoding.prompt_ids, ASKED))
        added = len(tokenizer.apply(encoding.prompt_ids, [{**ASKED[0], "tools": tools}])) - bare if tools else 0
    except Unrenderable as error:
        raise Refusal(f"The settings under `rollout` cannot work with this model: {error}.") from None
    return bare, added


def _check_template(config: Config, code: UserCode, tokenizer: Tokenizer) -> None:
    tools, (_, added) = code.described.tools, _prompt_overhead(code, tokenizer)
    if config.data.max_prompt_tokens and added >= config.data.max_prompt_tokens:
        raise Refusal(
            f"The tools' descriptions take {added} tokens of each prompt, and data.max_prompt_tokens is "
            f"{config.data.max_prompt_tokens}. Raise it by that much."
        )
    if tools:
        names = ", ".join(tool["function"]["name"] for tool in tools)
        log.info("Tools: %s. Their descriptions take %d tokens of each prompt.", names, added)


def _check_environment_names(code: UserCode, data: DataSets[Dataset]) -> None:
    """Refuse a row that names none of a dict of environments, as TRL does."""
    names = list(code.described.tools_of)
    if names == [""]:
        return
    for setting, rows in data.by_setting().items():
        for example in each_example(rows):
            name = code.described.environment_of(example.row)
            if name not in names:
                raise Refusal(
                    f"rollout.environment is a dict, so each row's column `environment` must be one of {names}. "
                    f"A row of runtime.{setting} has {name!r:.100}."
                )


def _check_harness(config: Config, data: DataSets[Dataset]) -> None:
    if config.rollout.harness and lengths_of(data).image_tokens:
        raise Refusal(
            "rollout.harness gets the prompt as the text $PROMPT, so it would never see the data's images. "
            "Use rollout.agent, whose prompt has them."
        )


def _require_an_address(host: str) -> None:
    from stages.rollout.endpoint import listening_socket

    try:
        listening_socket(host).close()
    except OSError as error:
        raise Refusal(f"rollout.host is '{host}', on which this machine cannot listen: {error.strerror}.") from None
    keep_off_the_proxy(host)
