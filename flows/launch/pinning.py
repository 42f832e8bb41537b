"""This module fixes for a whole run what could change under it: hub commits, the chat template and its clock."""

import hashlib
from dataclasses import replace
from datetime import datetime

from conf.errors import Refusal
from conf.keys import with_settings
from conf.schema import Config
from flows.launch.checks import naming
from flows.plan.types import Plan
from flows.store.metadata import Pins, Revision
from stages.chat.loading import template_text
from stages.chat.tokens import Chat
from stages.data.dataset import Dataset
from stages.data.mixture import Mixture
from stages.engines.base import ModelSpec
from stages.model_files.folders import is_on_hub, stored_folder


def pin_template(config: Config, before: Pins, may_change: bool = False) -> Pins:
    """Return the pins of the chat template and its clock. `before` is what the run pinned at its last start."""
    try:
        text = template_text(config.data.chat_template)
    except Refusal:
        text = before.chat_template  # the file need not outlive the start of the run
        if not text:
            raise
    if before.template_time and text != before.chat_template and not may_change:
        raise Refusal("data.chat_template is not the template that the run began with. Restore it, or start a new run.")
    return Pins(text, config.data.template_time or before.template_time or datetime.now().isoformat(timespec="seconds"))


def with_pins(config: Config, pins: Pins) -> Config:
    commits = {f"models.{name}.revision": revision["commit"] for name, revision in pins.revisions.items()}
    data = replace(config.data, chat_template=pins.chat_template, template_time=pins.template_time)
    return with_settings(replace(config, data=data), commits)


def pin_revisions(plan: Plan, before: Pins) -> dict[str, Revision]:
    """Return the commit of each model from the hub, and fetch its small files."""
    specs = [placed.spec for placed in plan.models.values() if placed.slots and is_on_hub(placed.spec.settings)]
    return {spec.name: pin_revision(spec, before) for spec in specs}


def chat_digests(datasets: dict[str, Dataset | Mixture], before: dict[str, str], replaced: set[str]) -> dict[str, str]:
    """Return digests of what the rows' fingerprints leave out: reasoning, tool calls and the model's template."""
    digests, free = {}, {_turns_in(setting) for setting in replaced}
    for setting, data in datasets.items():
        digests[_turns_in(setting)] = data.turn_digest
        if data.tokenizer and not all(isinstance(form, str) for form in data.forms):
            digests["the model's chat template"] = data.tokenizer.apply(_template_digest)
    for what, digest in before.items():
        if digests.get(what, digest) != digest and what not in free:
            raise Refusal(f"There is a change in {what} since the run began. Restore it, or start a new run.")
    return before | digests


def _turns_in(setting: str) -> str:
    return f"the reasoning or the tool calls in runtime.{setting}"


def pin_revision(spec: ModelSpec, pins: Pins) -> Revision:
    model, before = spec.settings, pins.revisions.get(spec.name)
    if before and before["asked"] == model.revision:
        model = replace(model, revision=before["commit"])  # the branch may have moved on
    with naming(spec):
        commit = stored_folder(model).name
    if before and commit != before["commit"]:
        raise Refusal(
            f"models.{spec.name}.revision leads to commit {commit}, but the run began with {before['commit']}."
        )
    return {"asked": spec.settings.revision, "commit": commit}


def _template_digest(chat: Chat) -> str:
    return hashlib.sha256((chat.template.source if chat.template else "").encode()).hexdigest()
