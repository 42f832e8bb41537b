"""What each model of a configuration is for, which workflow they make, and that workflow under their names."""

import re
from dataclasses import dataclass
from typing import Any

from conf.chatlearn.sections import Section
from conf.errors import Refusal, suggest

ROLES = ("policy", "ppo_policy", "reference", "reward", "ppo_value", "value")  # the shipped workflows' names
ONLINE = ("policy", "ppo_policy", "reward")
NEEDS: dict[str, tuple[str, ...]] = {
    "ppo": (*ONLINE, "ppo_value"),
    "grpo": ONLINE,
    "rloo": ONLINE,
    "reinforce_pp": ONLINE,
    "online_dpo": (*ONLINE, "reference"),
    "dpo": ("ppo_policy", "reference"),
    "sft": ("ppo_policy",),
    "reward_model": ("reward",),
    "evaluate": (),
}
UNKNOWN = "unknown"  # a workflow that can be planned but not run


@dataclass
class Model:
    name: str
    keys: Section
    trains: bool
    on_cpu: bool
    role: str | None = None


def assign_roles(models: list[Model], named: dict[str, str]) -> None:
    """By the command line, then by name. Only a reward's role may be held by several models."""
    names = [model.name for model in models]
    for name, role in named.items():
        if name not in names:
            raise Refusal(f"chatlearn.roles names the model '{name}'. {suggest(name, names)}")
        if role not in ROLES:
            raise Refusal(f"chatlearn.roles.{name} cannot be '{role}'. {suggest(role, ROLES)}")
    for model in sorted(models, key=lambda model: (model.name not in named, model.name not in ROLES)):
        guess = named.get(model.name) or _role_by_name(model)
        if guess == "reward" or not (model.on_cpu or any(other.role == guess for other in models)):
            model.role = guess


def _role_by_name(model: Model) -> str | None:
    name = model.name.lower()
    if re.search("reward|judge|grader|verifier|(^|_)rm($|_)", name):
        return "reward"
    if re.search("(^|_)ref", name):
        return None if model.trains else "reference"
    if re.search("value|critic", name):
        return "ppo_value" if model.trains else "value"
    if re.search("policy|actor|train|rollout|generat|sampler", name):
        return "ppo_policy" if model.trains else "policy"
    return None


def infer_workflow(models: list[Model], hints: list[str], group: int, compared: int) -> str:
    """Several workflows have the same models. Then the first hint that names one decides, or else the group's size."""
    roles = {model.role for model in models}
    if not any(model.trains for model in models):
        return "evaluate" if roles <= {"policy", "reward"} else UNKNOWN
    if any(model.trains and model.role == "reward" for model in models):
        return "reward_model" if len(models) == 1 else UNKNOWN
    if roles.issuperset(NEEDS["ppo"]):
        return "ppo"
    if roles.issuperset(ONLINE):
        fitting = [name for name in ("online_dpo", "grpo", "rloo", "reinforce_pp") if roles.issuperset(NEEDS[name])]
        hinted = [name for hint in hints for name in fitting if name in hint.lower()]
        by_size = "online_dpo" if compared > 1 and "reference" in roles else "grpo" if group > 1 else "reinforce_pp"
        return hinted[0] if hinted else by_size
    if "ppo_policy" in roles and "policy" not in roles:
        return "dpo" if "reference" in roles else "sft"
    return UNKNOWN


def model_names(models: list[Model], workflow: str) -> dict[str, str]:
    """From the names in the workflow's file to the configuration's."""
    names = {str(model.role): model.name for model in reversed(models) if model.role}
    if workflow in ("dpo", "sft") or (workflow == "evaluate" and "policy" not in names and "ppo_policy" in names):
        names["policy"] = names.pop("ppo_policy")
    if workflow == "ppo":
        names.setdefault("value", names["ppo_value"])  # the critic's trainer gives the values itself
    return names


def rename_models(tree: dict[str, Any], names: dict[str, str], own: list[str]) -> None:
    """Renames the models throughout composed settings, and switches off the stages whose model the file lacks."""

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        if isinstance(value, str):
            return re.sub(r"(?<=\$\{models\.)\w+", lambda match: names.get(match[0], match[0]), value)
        return value

    tree.update(renamed(tree))
    shipped = tree["models"]
    unused = {name: model for name, model in shipped.items() if name not in names and name not in own}
    tree["models"] = {name: {} for name in own} | unused
    tree["models"] |= {names[role]: shipped[role] for role in reversed(ROLES) if role in names}
    workflow = tree["workflow"]
    for graph in ("stages", "eval"):
        stages = workflow.get(graph, {})
        for name, stage in list(stages.items()):
            if stage.get("model") in names:
                stage["model"] = names[stage["model"]]
                stage |= {"when": True} if name == "reference" else {}  # it has its GPUs, whatever the KL weighs
            elif stage.get("model") or (name == "pass_at_k" and "reward" not in names):
                del stages[name]
    pairs = {names[receiver]: names[source] for receiver, source in workflow.get("sync", {}).items()}
    workflow["sync"] = {receiver: source for receiver, source in pairs.items() if receiver != source}
    workflow["export"] = names.get(workflow.get("export"))
    if "policy" not in names and workflow.get("data", "prompts") == "prompts":
        workflow["data"] = "completions"  # nothing generates, so the responses must be given


def models_in_use(workflow: dict[str, Any]) -> set[str]:
    return {stage.get("model") for graph in ("stages", "eval") for stage in workflow.get(graph, {}).values()}


def hold_place(workflow: dict[str, Any], model: Model) -> None:
    """The planner places only the models that a stage uses."""
    op = "score" if model.on_cpu else "logprobs"
    stage = {"op": op, "model": model.name, "rename": {op: f"{op}_{model.name}"}}
    workflow.setdefault("stages" if workflow.get("stages") else "eval", {})[f"unknown_{model.name}"] = stage
