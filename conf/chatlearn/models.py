"""This module translates each model's keys, finds its role, and names the workflow's models after them."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from conf.chatlearn.dialect import ChatLearnFiles, Section, Tree
from conf.chatlearn.translation import Translation
from conf.errors import Refusal, suggest
from conf.redaction import map_texts
from conf.schema.optimizer import OptimizerConfig

Number = TypeVar("Number", int, float)
NO_FUNCTION = "not_given"  # stands for a Python class of ChatLearn's until the user names a function
GPU_KEYS = ("num_gpu", "num_device")
PATH_KEYS = ("pretrain_or_model", "model_path", "load", "path", "pretrain")
OFFLOAD_KEYS = ("offload_weights", "offload_optimizer_states", "free_grad_buffers", "free_memory", "force_free_memory")
OPTIMIZER: dict[str, tuple[type, tuple[str, ...]]] = {
    "lr": (float, ("lr", "learning_rate", "optimizer.lr")),
    "min_lr": (float, ("min_lr", "optimizer.min_lr")),
    "eps": (float, ("adam_eps",)),
    "weight_decay": (float, ("weight_decay", "l2", "optimizer.weight_decay")),
    "clip_grad": (float, ("clip_grad", "max_norm", "optimizer.clip_grad")),
    "warmup_steps": (int, ("lr_warmup_iters",)),
    "decay_steps": (int, ("lr_decay_iters",)),
    "offload": (bool, ("adam_offload",)),
}
SPLITS = ("pipeline_model_parallel_size", "expert_model_parallel_size", "context_parallel_size", "sp_size")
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
class ImportedModel:
    name: str
    keys: Section
    trains: bool
    on_cpu: bool
    role: str | None = None


def read_model(name: str, entry: Tree, reader: ChatLearnFiles, overridden: Collection[str]) -> ImportedModel:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise Refusal(f"{reader.entry}: the model {name!r} needs a name of letters, digits and underscores.")
    if not isinstance(entry, dict):
        raise Refusal(f"{entry.place}: models.{name} has no `key: value` lines. It needs num_gpu or num_cpu.")
    own = Section(f"models.{name}", entry)
    file = own.leaves.get("model_config_file")
    from_file = reader.named_file(file) if file and (own.take(str, "model_config_file") or file.unset) else {}
    parallel = {key: leaf for key, leaf in from_file.items() if key.endswith("parallel_size") or key == "zero_size"}
    keys = Section(own.name, from_file, entry, parallel)
    keys.take(str, "model_config_file")
    gpus, cpus = keys.take(int, *GPU_KEYS), keys.take(int, "num_cpu")
    if not gpus and not cpus and f"models.{name}.num_gpu" not in overridden:
        variable = keys.unset(*GPU_KEYS, "num_cpu")
        cause = f"takes its size from the variable '{variable}', which is not set" if variable else "has no num_gpu"
        raise Refusal(f"{reader.entry}: models.{name} {cause}. Set it, or add models.{name}.num_gpu=N.")
    trains = keys.take(bool, "trainable")
    trains = bool(re.search("^ppo_|train", name)) if trains is None else trains
    return ImportedModel(name, keys, trains, on_cpu=bool(cpus and not gpus))


def translate_model(model: ImportedModel, layer: Translation) -> None:
    keys, at = model.keys, f"models.{model.name}"
    if model.on_cpu:
        layer.put(f"{at}.num_gpu", 0, reported=False)
        layer.put(f"{at}.num_cpu", keys.take(int, "num_cpu"))
        layer.set(f"{at}.function", "math" if "math" in model.name else NO_FUNCTION)
        if "math" in model.name:
            layer.note("replaced", "its Python class by the built-in maths reward, which gives 1 or 0", model.name)
        _translate_layout(model, Translation())  # its file may inherit what only a network has
    else:
        layer.put(f"{at}.num_gpu", keys.take(int, *GPU_KEYS), reported=False)
        layer.put(f"{at}.label", keys.take(str, "label"))
        _translate_layout(model, layer)
    _translate_training(model, layer if model.trains else Translation())


def translate_paths(models: list[ImportedModel], layer: Translation) -> None:
    """Link the models with the same weights, so that one override moves them all. `models` are in the roles' order."""
    paths = {model.name: path for model in models if (path := model.keys.take(str, *PATH_KEYS)) and not model.on_cpu}
    names = {model.role: model.name for model in models}
    for receiver, source in (("policy", "ppo_policy"), ("ppo_value", "value")):  # the other way is a default
        if receiver in names and names.get(source) in paths:
            paths.setdefault(names[receiver], paths[names[source]])
    for name, path in paths.items():
        first = next(model.name for model in models if paths.get(model.name) == path)
        layer.put(f"models.{name}.path", path)
        if first != name:
            layer.set(f"models.{name}.path", f"${{models.{first}.path}}")


def _translate_layout(model: ImportedModel, layer: Translation) -> None:
    keys, at = model.keys, f"models.{model.name}"
    bf16, fp16 = keys.take(bool, "bf16"), keys.take(bool, "fp16")
    if fp16 or bf16 is not None:
        layer.put(f"{at}.dtype", "bf16" if bf16 or fp16 else "fp32")
    if fp16:
        layer.note("replaced", "fp16 by bf16", model.name)
    layer.put(f"{at}.generation_batch_size", positive(keys.take(int, "generation_batch_size")))
    # ChatLearn reads these only where they apply, so elsewhere they may hold anything.
    frequency, share = keys.take(int, "sync_frequency"), keys.take(float, "gpu_memory_utilization")
    layer.put(f"{at}.sync_frequency", frequency if model.role in ("policy", "value") else positive(frequency))
    layer.put(f"{at}.sglang.memory_fraction", share if model.role == "policy" or 0 < (share or 0) <= 1 else None)
    if flags := [key for key in OFFLOAD_KEYS if keys.take(bool, key)]:
        layer.put("runtime.offload", "always")
        layer.note("replaced", f"{', '.join(flags)} by runtime.offload=always, which holds for all models", model.name)

    tensor, stage = keys.take(int, "tensor_model_parallel_size"), keys.take(int, "zero_stage")
    splits = [f"{key}={size}" for key in SPLITS if (size := keys.take(int, key) or 1) > 1]
    shards, distributed = keys.take(int, "zero_size", "fsdp_size") or 1, keys.take(bool, "use_distributed_optimizer")
    if model.role == "policy":
        stage = None
        for split in [*splits, f"zero_size={shards}"] if shards > 1 else splits:
            layer.note("replaced", f"{split} by more replicas; a generator is split by tensor only", model.name)
    else:
        if splits or (stage is None and shards > 1):
            stage = 3
        for split in splits:
            layer.note("replaced", f"{split} by ZeRO-3", model.name)
        if stage == 3 and shards not in (1, keys.take(int, *GPU_KEYS)):
            layer.note("replaced", f"zero_size={shards} by ZeRO-3 over all the model's GPUs", model.name)
        adapted = model.trains and keys.take(bool, "lora.enable_lora")
        if (tensor or 1) > 1 and (stage == 3 or adapted):
            other = "LoRA" if adapted else "it"
            layer.note("replaced", f"tensor parallelism by ZeRO-3, as it does not combine with {other}", model.name)
            tensor, stage = 1, 3
        if model.trains and not stage and (distributed or keys.take(bool, "adam_offload")):
            stage = 1
    layer.put(f"{at}.tensor_model_parallel_size", tensor, reported=tensor != 1)
    layer.put(f"{at}.zero_stage", stage if model.trains or stage == 3 else None)


def _translate_training(model: ImportedModel, layer: Translation) -> None:
    keys, at = model.keys, f"models.{model.name}"
    for name, (kind, spellings) in OPTIMIZER.items():
        value = keys.take(kind, *spellings)
        layer.put(f"{at}.optimizer.{name}", positive(value) if name == "decay_steps" else value)
    betas = [keys.take(float, f"adam_beta{number}") for number in (1, 2)]
    if betas != [None, None]:
        usual = OptimizerConfig().betas
        layer.put(f"{at}.optimizer.betas", [usual[at] if beta is None else beta for at, beta in enumerate(betas)])
    style = keys.take(str, "lr_decay_style", "lr_scheduler")
    if style in (None, "constant", "linear", "cosine"):
        layer.put(f"{at}.optimizer.schedule", style)
    else:
        layer.note("differs", f"lr_decay_style={style}: optimizer.schedule is constant, linear or cosine", model.name)

    granularity = keys.take(str, "recompute_granularity")
    recomputes = [keys.take(bool, key) for key in ("gradient_checkpointing", "recompute_activations")]
    layer.put(f"{at}.gradient_checkpointing", True if granularity or any(recomputes) else recomputes[0])

    rank, scaling = keys.take(int, "lora.lora_dim") or 8, keys.take(float, "lora.lora_scaling") or 1.0
    layers = keys.take(str, "lora.lora_layer")
    if keys.take(bool, "lora.enable_lora") and model.trains:
        layer.put(f"{at}.lora.rank", rank)
        layer.put(f"{at}.lora.alpha", rank * scaling)
        layer.note("replaced", f"lora_layer={layers or 'its default'} by every linear layer but the head", model.name)
    else:
        keys.take(str, *(key for key in keys.leaves if key.startswith("lora.")))


def positive(number: Number | None) -> Number | None:
    """Return None for ChatLearn's -1, which means `no limit` or `as elsewhere`."""
    return number if number and number > 0 else None


def assign_roles(models: list[ImportedModel], named: dict[str, str]) -> None:
    """Assign roles by the command line, then by name. Only a reward's role may be held by several models."""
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


def _role_by_name(model: ImportedModel) -> str | None:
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


def infer_workflow(models: list[ImportedModel], hints: list[str], group: int, compared: int) -> str:
    """Return the workflow for these models. Among several, the first hint decides, or else the group's size."""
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
        if hinted:
            return hinted[0]
        if compared > 1 and "reference" in roles:
            return "online_dpo"
        return "grpo" if group > 1 else "reinforce_pp"
    if "ppo_policy" in roles and "policy" not in roles:
        return "dpo" if "reference" in roles else "sft"
    return UNKNOWN


def model_names(models: list[ImportedModel], workflow: str) -> dict[str, str]:
    names = {str(model.role): model.name for model in reversed(models) if model.role}
    if workflow in ("dpo", "sft") or (workflow == "evaluate" and "policy" not in names and "ppo_policy" in names):
        names["policy"] = names.pop("ppo_policy")
    if workflow == "ppo":
        names.setdefault("value", names["ppo_value"])  # the critic's trainer gives the values itself
    return names


def rename_models(tree: dict[str, Any], names: dict[str, str], own: list[str]) -> None:
    """Rename the models throughout composed settings, and remove the stages whose model the file lacks."""
    link = re.compile(r"(?<=\$\{models\.)\w+")
    tree.update(map_texts(partial(link.sub, lambda match: names.get(match[0], match[0])), tree))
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


def hold_place(workflow: dict[str, Any], model: ImportedModel) -> None:
    """Add a stage for `model`, since the planner places only the models that a stage uses."""
    op = "score" if model.on_cpu else "logprobs"
    stage = {"op": op, "model": model.name, "rename": {op: f"{op}_{model.name}"}}
    workflow.setdefault("stages" if workflow.get("stages") else "eval", {})[f"unknown_{model.name}"] = stage
