"""An input that is added to `ModelInput`, as docs/engines.md describes, reaches every model or is refused."""

import json
from collections import defaultdict
from dataclasses import dataclass, fields

import numpy as np
import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.plan.hardware import plan_for
from stages import stage
from stages.engines import inputs
from stages.models.network import Network
from tests.support import in_process
from tests.support.planning import planned, printed

WRITER = f"{{op:'{__name__}:read_style'}}"
STYLED = ["workflow=grpo", f"+workflow.stages.style={WRITER}"]
OWN_EVALUATION = "+workflow.eval={generation:{op:generate,model:policy},reward:{op:score,model:reward}}"


@dataclass(frozen=True)
class StyledInput(inputs.ModelInput):
    style: np.ndarray | None = inputs.input_column("sample", np.int64)  # noqa: RUF009


@stage(reads=["row"], writes=["style"])
def read_style(batch, context):
    return {"style": np.array([row["style"] for row in batch["row"]])}


@pytest.fixture(autouse=True)
def with_the_input(monkeypatch):
    monkeypatch.setitem(inputs.INPUT_COLUMNS, "style", fields(StyledInput)[-1].metadata["column"])
    monkeypatch.setattr(inputs.ModelInput, "style", None, raising=False)
    monkeypatch.setattr(inputs, "ModelInput", StyledInput)


def test_the_sampler_the_reference_and_the_trainer_get_each_samples_own_value(tmp_path, monkeypatch):
    given, give = defaultdict(set), Network.give

    def add_the_style(network, tokens, share=None):
        give(network, tokens, share)
        is_new, network.styles = not hasattr(network, "styles"), network._per_token(tokens, "style", 0, share)
        if network.styles is not None:
            given[network] |= set(network.styles.tolist()) - {0}

        def shifted(module, ids, vectors):
            return vectors if network.styles is None else vectors + 0.02 * network.styles.view(*vectors.shape[:2], 1)

        if is_new:
            network.model.get_input_embeddings().register_forward_hook(shifted)

    monkeypatch.setattr(Network, "give", add_the_style)
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"prompt": "The same text", "style": style}) + "\n" for style in (1, 2, 3, 4)))
    settings = [f"runtime.data_path={data}", "workflow.samples_per_prompt=4", "runtime.num_episode=2"]
    settings.append("runtime.weight_sync=disk")  # the sampler then has a network of its own
    metrics = in_process.run(tmp_path / "run", *STYLED, *settings).metrics.read()
    assert list(given.values()) == [{1, 2, 3, 4}] * 3
    assert max(row["logprob_gap"] for row in metrics) < 1e-3
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-3)


def test_the_plan_names_the_input_only_where_a_stage_writes_it():
    assert printed("+experiment=tiny", *STYLED).count("is given style") == 3
    assert "is given" not in printed("+experiment=tiny", *STYLED, "+workflow.stages.style.rename.style=styles")


def test_an_evaluation_without_the_input_is_refused():
    with pytest.raises(Refusal, match="'policy' gets the input 'style' in training, and would be evaluated without"):
        plan_for(load_config(["+experiment=tiny", *STYLED, OWN_EVALUATION]))
    assert planned("+experiment=tiny", *STYLED, OWN_EVALUATION, f"+workflow.eval.style={WRITER}")["eval_steps"]


def test_sglang_is_neither_chosen_nor_allowed_for_a_model_with_the_input():
    on_gpus = ["+experiment=llama70b", "workflow=ppo"]
    assert planned(*on_gpus)["models"]["policy"]["engine"] == "sglang"
    on_gpus.append(STYLED[1])
    assert planned(*on_gpus, "models.policy.engine=auto")["models"]["policy"]["engine"] == "sampler"
    with pytest.raises(Refusal, match="engine=sglang cannot serve 'policy': it is given 'style'"):
        plan_for(load_config([*on_gpus, "models.policy.engine=sglang"]))
