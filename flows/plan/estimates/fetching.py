"""`fetch_configs` downloads the small files of the hub models that a plan would otherwise know nothing of."""

from conf.errors import Refusal
from conf.schema import Config
from stages.model_files.folders import config_at_hand, model_folder


def fetch_configs(config: Config) -> list[str]:
    """Return the reason for each model that the hub did not give."""
    stages = [stage for stage in (*config.workflow.stages.values(), *config.workflow.eval.values()) if stage.when]
    used = {
        name
        for stage in stages
        for name in (stage.sum_of if isinstance(stage.sum_of, dict) and stage.sum_of else [stage.model])
    }
    reasons: dict[tuple[str, str | None], str] = {}
    for name, model in config.models.items():
        if name not in used or model.is_callable or not model.path or (model.path, model.revision) in reasons:
            continue
        try:
            if config_at_hand(model) is None:
                model_folder(model, weights=False)
        except Refusal as refusal:
            reasons[model.path, model.revision] = f"models.{name}: {refusal}"
    return list(reasons.values())
