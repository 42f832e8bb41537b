"""What can be refused from a model's configuration and file headers, before launch. No torch, no weights."""

import json
from collections.abc import Iterable
from typing import Any

from conf.errors import Refusal, suggest
from stages.engines.base import ModelSpec
from stages.model_files import RANDOM_PREFIX, model_config, model_folder, random_vocabulary, stored_shapes, weight_files


def check_model(spec: ModelSpec) -> None:
    if spec.kind == "callable":
        return
    _check_options(spec)
    config = model_config(str(spec.settings.path))
    if spec.tp_size > 1:
        _check_split(spec, config)
    if spec.kind == "frozen" and spec.head == "score" and not spec.source:
        _check_head(spec, config)
        label_index(spec, config)


def check_vocabularies(specs: Iterable[ModelSpec]) -> None:
    """Models that are handed token ids must agree on them. A frozen reward model gets text, and need not."""
    users = [s for s in specs if s.kind != "callable" and not (s.kind == "frozen" and s.head == "score")]
    by_path = {str(spec.settings.path): spec for spec in reversed(users)}
    if len(by_path) < 2:
        return
    known = [(spec, tokens) for path, spec in reversed(by_path.items()) if (tokens := _vocabulary(path)) is not None]
    for spec, tokens in known[1:]:
        if tokens != known[0][1]:
            first = known[0][0]
            raise Refusal(
                f"models.{spec.name} ('{spec.settings.path}') has another vocabulary than models.{first.name} "
                f"('{first.settings.path}'), and would misread its token ids. Name a model with the same tokenizer."
            )


def label_index(spec: ModelSpec, config: dict[str, Any]) -> int | None:
    """The class whose log-odds are the reward, or None for a scalar head."""
    named = {str(name): int(index) for index, name in (config.get("id2label") or {}).items()}
    classes = named or {f"LABEL_{index}": index for index in range(config.get("num_labels", 2))}
    label, key = spec.settings.label, f"models.{spec.name}.label"
    if len(classes) == 1:
        if label is not None and label not in classes:
            raise Refusal(
                f"{key} is '{label}', but '{spec.settings.path}' gives one score and has no classes. Unset it."
            )
        return None
    if label is None:
        raise Refusal(
            f"'{spec.settings.path}' is a classifier. Set {key} to the class to reward: {', '.join(classes)}."
        )
    if label not in classes:
        raise Refusal(f"{key}: '{spec.settings.path}' has no class '{label}'. {suggest(label, classes)}")
    return classes[label]


def no_head(spec: ModelSpec, tensor: str) -> Refusal:
    return Refusal(
        f"models.{spec.name}: '{spec.settings.path}' has no trained reward head: the tensor '{tensor}' is missing.\n"
        "Name a reward model or a classifier, or train one with `python -m flows.reward_model`."
    )


def _check_options(spec: ModelSpec) -> None:
    settings, trains, split = spec.settings, spec.kind == "trainer", spec.tp_size > 1
    unsupported = {
        "optimizer.min_lr is above optimizer.lr": trains and settings.optimizer.min_lr > settings.optimizer.lr,
        "tensor parallelism does not combine with zero_stage=3. Choose one, or a lower stage": split and spec.lockstep,
        "tensor parallelism does not combine with LoRA. Shard it by zero_stage=3": split
        and trains
        and settings.lora.rank,
        "optimizer.offload needs a zero_stage of 1 to 3": trains
        and settings.optimizer.offload
        and not settings.zero_stage,
        "optimizer.betas must be two numbers, each from 0 to below 1": trains
        and not (len(settings.optimizer.betas) == 2 and all(0 <= beta < 1 for beta in settings.optimizer.betas)),
    }
    for message, applies in unsupported.items():
        if applies:
            raise Refusal(f"models.{spec.name}: {message}.")


def _check_split(spec: ModelSpec, config: dict[str, Any]) -> None:
    key = f"models.{spec.name}.tensor_model_parallel_size"
    sizes = {"attention heads": config.get("num_attention_heads", config.get("n_head"))}
    if spec.kind != "sglang":  # SGLang copies key-value heads where there are too few
        if "num_key_value_heads" not in config:
            raise Refusal(
                f"{key}: a {config.get('model_type')} model cannot be split. Set it to 1; zero_stage=3 shards."
            )
        sizes |= {"key-value heads": config["num_key_value_heads"], "MLP units": config.get("intermediate_size")}
    for what, size in sizes.items():
        if size and size % spec.tp_size:
            raise Refusal(
                f"{key}={spec.tp_size} does not divide the {size} {what} of '{spec.settings.path}'. Choose a divisor."
            )


def _check_head(spec: ModelSpec, config: dict[str, Any]) -> None:
    path = str(spec.settings.path)
    files = [] if path.startswith(RANDOM_PREFIX) else weight_files(model_folder(path, weights=False))
    if files:
        parts = {name.partition(".")[0] for file in files for name in stored_shapes(file)}
        trained = any(part == "score" or part.startswith("classif") for part in parts)
    else:
        trained = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if not trained:
        raise no_head(spec, "score.weight")


def _vocabulary(path: str) -> Any:
    """Added tokens are left out: a reward model often has a padding token more."""
    if path.startswith(RANDOM_PREFIX):
        return random_vocabulary()
    folder = model_folder(path, weights=False)
    if (folder / "tokenizer.json").is_file():
        return json.loads((folder / "tokenizer.json").read_bytes())["model"].get("vocab")
    return json.loads((folder / "vocab.json").read_bytes()) if (folder / "vocab.json").is_file() else None
