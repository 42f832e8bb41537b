"""Fixes for the whole of a run what could change under it: hub commits, the chat template and its clock."""

import copy
import hashlib
from datetime import datetime
from typing import Any

from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from flows.launch.checks import naming
from flows.plan.types import Plan
from stages.chat.loading import template_text
from stages.chat.tokens import Chat
from stages.data.dataset import Dataset
from stages.model_files.folders import is_on_hub, stored_folder


def with_pinned_template(
    config: Config, before: dict[str, Any], may_change: bool = False
) -> tuple[Config, dict[str, Any]]:
    """A copy of the settings for the workers, and what to store. `before` is what the run stored at its last start."""
    pinned, given = copy.deepcopy(config), config.data.chat_template
    try:
        text = template_text(given)
    except Refusal:
        if not (text := before.get("chat_template")):  # the file need not outlive the start of the run
            raise
    if "template_time" in before and text != before["chat_template"] and not may_change:
        raise Refusal("data.chat_template is not the template that the run began with. Restore it, or start a new run.")
    time = config.data.template_time or before.get("template_time") or datetime.now().isoformat(timespec="seconds")
    pinned.data.chat_template, pinned.data.template_time = text, time
    return pinned, {"chat_template": text, "template_time": time}


def pin_revisions(config: Config, plan: Plan, before: dict[str, Any]) -> dict[str, Any]:
    """Gives each hub model in `config` its commit, and fetches its small files. Returns what to store."""
    revisions = {}
    for name, placed in plan.models.items():
        model = config.models[name]
        if placed.slots and is_on_hub(model):
            with naming(placed.spec):
                revisions[name] = pin_revision(name, model, before)
    return {"revisions": revisions}


def chat_digests(datasets: dict[str, Dataset], before: dict[str, Any], replaced: set[str]) -> dict[str, Any]:
    """What the rows' own fingerprints leave out: their reasoning and tool calls, and the model's template."""
    digests, free = {}, {_turns_in(setting) for setting in replaced}
    for setting, data in datasets.items():
        digests[_turns_in(setting)] = data.store.turn_digest.hexdigest()
        if data.tokenizer and not all(isinstance(form, str) for form in data.forms):
            digests["the model's chat template"] = data.tokenizer.apply(_template_digest)
    for what, digest in before.get("chats", {}).items():
        if digests.get(what, digest) != digest and what not in free:
            raise Refusal(f"There is a change in {what} since the run began. Restore it, or start a new run.")
    return {"chats": before.get("chats", {}) | digests}


def _turns_in(setting: str) -> str:
    return f"the reasoning or the tool calls in runtime.{setting}"


def pin_revision(name: str, model: ModelConfig, pins: dict[str, Any]) -> dict[str, Any]:
    asked, before = model.revision, pins.get("revisions", {}).get(name)
    if before and before["asked"] == asked:
        model.revision = before["commit"]  # the branch may have moved on
    commit = stored_folder(model).name
    if before and commit != before["commit"]:
        raise Refusal(f"models.{name}.revision leads to commit {commit}, but the run began with {before['commit']}.")
    model.revision = commit
    return {"asked": asked, "commit": commit}


def _template_digest(chat: Chat) -> str:
    return hashlib.sha256((chat.template.source if chat.template else "").encode()).hexdigest()
