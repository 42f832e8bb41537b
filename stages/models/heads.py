"""This module finds the scalar head of a reward model or a critic, and which of its outputs is the reward."""

from pathlib import Path
from typing import Any

from conf.errors import Refusal, suggest
from stages.engines.base import ModelSpec
from stages.model_files.metadata import is_classifier, stored_shapes, weight_files

HEAD_PREFIXES = ("score.", "classif", "pre_classifier.")


def reads_classes(spec: ModelSpec) -> bool:
    """Return whether the stored head is used as it is. Any other scalar head has one output, and may be new."""
    return spec.on_torch and spec.head == "score" and not spec.gets_tokens and not spec.source


def head_renames(config: dict[str, Any], spec: ModelSpec) -> dict[str, str]:
    """Return the renaming of a stored head to `score`. OpenRLHF gives its head's name in the configuration."""
    prefix = config.get("value_head_prefix")
    return {f"{prefix}.weight": "score.weight"} if prefix not in (None, "score") and spec.head != "lm" else {}


def head_rows(config: dict[str, Any], spec: ModelSpec, shapes: dict[str, tuple[int, ...]]) -> int | None:
    """Return the number of outputs of the linear head among the stored `shapes`, or None if there is none."""
    return next((shapes[name][0] for name in ("score.weight", *head_renames(config, spec)) if name in shapes), None)


def check_head(spec: ModelSpec, config: dict[str, Any], folder: Path | None) -> None:
    """Refuse a missing head or a wrong label, by the weights' headers if they are here, else by `config`."""
    shapes = {
        name: shape for file in (weight_files(folder) if folder else ()) for name, shape in stored_shapes(file).items()
    }
    rows = head_rows(config, spec, shapes)
    is_stored = rows or any(name.startswith(HEAD_PREFIXES) for name in shapes)
    is_declared = is_classifier(config) or config.get("value_head_prefix")
    if not (is_stored if shapes else is_declared):
        raise no_head(spec, "score.weight")
    if rows and rows != len(config.get("id2label") or ()):
        config = {"num_labels": rows}
    if shapes or config.get("id2label") or config.get("num_labels"):  # otherwise only the weights can tell
        label_index(spec, config)


def label_index(spec: ModelSpec, config: dict[str, Any]) -> int | None:
    """Return the index of the rewarded class, or None for a scalar head."""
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
