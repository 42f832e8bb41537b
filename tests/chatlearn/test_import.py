import shutil
from pathlib import Path

import pytest
import yaml

from conf.errors import Refusal
from conf.load import load_config
from flows.plan.hardware import plan_for
from flows.plan.render import as_json
from tests.support.in_process import Interrupted, resume, run_config, stop_at
from tests.support.planning import planned
from tests.support.results import outcome_of

EXAMPLE = Path(__file__).parent / "example"
SMALL = {
    "policy_model_path": "random:llama",
    "reward_model_path": "random:reward",
    "reward_label": "None",
    "num_episode": "3",
    "sample_per_episode": "4",
    "train_global_batch_size": "2",
    "max_new_tokens": "4",
}
FROZEN, TRAINER = {"num_gpu": 2, "trainable": False}, {"num_gpu": 2, "trainable": True}
ONLINE = {"policy": FROZEN, "reference": FROZEN, "reward": FROZEN, "ppo_policy": TRAINER}


@pytest.fixture
def load(tmp_path):
    def load(models, *overrides, runtime=None, workflow=None):
        (tmp_path / "entry.yaml").write_text(yaml.safe_dump({"models": models, "rlhf": runtime}, sort_keys=False))
        return load_config([f"chatlearn={tmp_path}/entry.yaml", *overrides], workflow=workflow)

    return load


@pytest.mark.slow
def test_the_example_trains_and_resumes_with_or_without_its_files(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, tmp_path / "configs")

    def first_command(folder, **options):
        monkeypatch.setenv("output_dir", str(tmp_path / folder))
        return run_config(
            load_config([f"chatlearn={tmp_path}/configs/rlhf.yaml", "report.tensorboard=false"]), **options
        )

    for name, value in SMALL.items():
        monkeypatch.setenv(name, value)
    unbroken = outcome_of(first_command("unbroken"))
    assert [row["episode"] for row in unbroken["metrics"]] == [1, 2, 3]
    for episode in (2, 3):
        with pytest.raises(Interrupted):
            first_command("broken", before_step=stop_at(episode, "policy_update"))
    monkeypatch.undo()
    shutil.rmtree(tmp_path / "configs")
    assert outcome_of(resume(tmp_path / "broken")) == unbroken


def test_hyperparameters_are_translated_between_the_experiment_and_the_command_line(monkeypatch, capsys):
    monkeypatch.setenv("enable_lora_policy", "true")
    monkeypatch.setenv("offload", "True")
    config = load_config(
        ["+experiment=sentiment", f"chatlearn={EXAMPLE}/rlhf.yaml", "algorithm.gamma=0.5", "models.policy.path=other"]
    )
    trainer, algorithm = config.models["ppo_policy"], config.algorithm
    assert (trainer.optimizer.lr, trainer.optimizer.betas, trainer.optimizer.clip_grad) == (5e-5, [0.9, 0.95], 0.5)
    assert (config.models["ppo_value"].optimizer.lr, trainer.lora.rank, trainer.lora.alpha) == (1e-4, 4, 4.0)
    assert (algorithm.kl_coef, algorithm.gamma, algorithm.gae_lambda, algorithm.value_clip) == (0.1, 0.5, 0.9, 0.3)
    assert (config.data.max_prompt_tokens, config.sampling.max_new_tokens, config.sampling.top_k) == (80, 16, 0)
    assert (config.runtime.offload, config.runtime.keep_best, config.data.limit) == ("always", False, None)
    assert {name for name, model in config.models.items() if model.path != "other"} == {"reward"}
    out, report = capsys.readouterr()
    assert not out
    assert "optimizer.lr=5e-05" in report
    assert "use_flash_attn" in report.partition("No meaning here")[2]


@pytest.mark.parametrize(
    ("models", "workflow"),
    [
        ({"rollout": FROZEN, "rm": FROZEN, "actor": TRAINER, "critic": TRAINER, "ref_policy": FROZEN}, "ppo"),
        ({**ONLINE, "policy": {**FROZEN, "num_inference_per_prompt": 4}, "math_reward": {"num_cpu": 3}}, "grpo"),
        ({**ONLINE, "ppo_policy": {**TRAINER, "trainer_engine": "online_dpo"}}, "online_dpo"),
        ({**ONLINE, "reward": {**FROZEN, "init_kl_coef": 0}}, "reinforce_pp"),
        ({"policy": FROZEN, "reward": FROZEN, "policy_trainer": TRAINER}, "reinforce_pp"),
        ({"reference": FROZEN, "policy_trainer": TRAINER}, "dpo"),
        ({"policy": TRAINER}, "sft"),
        ({"reward": TRAINER}, "reward_model"),
        ({"reward": FROZEN}, "evaluate"),
        ({"policy": FROZEN, "ppo_policy": TRAINER, "tool": {"num_cpu": 1}}, "unknown"),
        ({"alpha": FROZEN, "beta": TRAINER}, "unknown"),
        ({**ONLINE, "teacher": FROZEN}, "reinforce_pp"),
    ],
)
def test_every_model_is_planned_under_its_own_name_and_saved_as_an_experiment(load, tmp_path, models, workflow):
    config = load(models, f"chatlearn.save_as={tmp_path}/experiment/mine.yaml")
    plan = as_json(plan_for(config))
    assert plan["workflow"] == workflow
    assert {name: len(model["slots"]) for name, model in plan["models"].items()} == {
        name: model.get("num_gpu", 0) for name, model in models.items()
    }
    native = load_config(["+experiment=mine"], str(tmp_path))
    assert as_json(plan_for(native)) == plan
    assert (native.algorithm, native.workflow.stages) == (config.algorithm, config.workflow.stages)
    assert all(native.models[name] == config.models[name] for name in models)
    assert (
        bool(native.workflow.blockers)
        == bool(config.workflow.blockers)
        == (workflow == "unknown" or "teacher" in models)
    )


def test_a_workflow_and_a_role_may_be_named(load, capsys):
    assert load(ONLINE, workflow="rloo").workflow.name == "rloo"
    assert set(plan_for(load(ONLINE, "workflow=evaluate")).models) == {"policy", "reward"}
    assert "left out, as evaluate has no use for it" in capsys.readouterr().err
    assert load({"a": FROZEN, "policy": TRAINER}, "chatlearn.roles.a=reference").workflow.name == "dpo"
    with pytest.raises(Refusal, match="lacks: ppo_value"):
        load(ONLINE, workflow="ppo")


def test_what_is_replaced_or_not_applied_is_reported(load, tmp_path, capsys):
    (tmp_path / "model.yaml").write_text("pipeline_model_parallel_size: 2\nngram_coef: 1\nlm_coef: 0\nmy_coef: 3")
    trainer = {**TRAINER, "pipeline_model_parallel_size": 1, "tensor_model_parallel_size": 2, "hidden_dropout": 0.1}
    models = {**ONLINE, "ppo_policy": {**trainer, "model_config_file": "model.yaml"}}
    config = load(models, runtime={"sample_per_episode": 16, "train_global_batch_size": 10})
    assert (config.models["ppo_policy"].zero_stage, config.models["ppo_policy"].tensor_model_parallel_size) == (3, 1)
    assert config.runtime.train_global_batch_size == 8
    replaced, _, rest = capsys.readouterr().err.partition("Replaced")[2].partition("training differs")
    differs, _, unknown = rest.partition("Unknown")
    assert "pipeline_model_parallel_size=2 by ZeRO-3" in replaced
    assert "train_global_batch_size=10 by 8" in replaced
    assert ("ngram_coef=1" in differs, "hidden_dropout=0.1" in differs, "lm_coef" in differs) == (True, True, False)
    assert "my_coef=3" in unknown


def test_what_a_run_lacks_refuses_the_run_but_not_the_plan(load, tmp_path):
    (tmp_path / "megatron" / "iter_0000100").mkdir(parents=True)
    models = {"policy": {**FROZEN, "load": str(tmp_path / "megatron")}, "reward": {"num_cpu": 1}}
    models["reward2"] = {**FROZEN, "load": "${lacking_weights}"}
    runtime = {"eval_data_path": "${lacking_data}", "output_dir": str(tmp_path / "run")}
    config = load(models, runtime=runtime)
    entry = f"chatlearn={tmp_path}/entry.yaml"
    plan = planned(entry, f"chatlearn.save_as={tmp_path}/experiment/saved.yaml")
    assert (plan["total_gpus"], plan["launch_needs"][:4]) == (4, config.workflow.blockers)
    saved = planned("--config-dir", str(tmp_path), "+experiment=saved")
    assert (saved["total_gpus"], saved["launch_needs"][:2]) == (4, config.workflow.blockers[:2])
    with pytest.raises(Refusal, match=r"(?s)Megatron checkpoint. Convert.*function=.*lacking_weights.*lacking_data"):
        run_config(config)
    given = ["models.policy.path=a", "models.reward2.path=b", "models.reward.function=math", "runtime.data_path=c"]
    assert not load(models, *given, runtime=runtime).workflow.blockers


@pytest.mark.parametrize(
    ("policy", "runtime", "message"),
    [
        ({"num_gpu": "${lacking}"}, {}, "models.policy takes its size from the variable 'lacking'"),
        ({"num_gpu": "many"}, {}, "line 3: models.policy.num_gpu is 'many'; it must be a whole number"),
        ({"num_gpu": 1, "model_config_file": "gone.yaml"}, {}, "gone.yaml', and there is no such file"),
        ({"num_gpu": 1}, {"colocation": ["policy,polcy"]}, "'polcy'. Did you mean 'policy'"),
    ],
)
def test_wrong_values_are_refused(load, policy, runtime, message):
    with pytest.raises(Refusal, match=message):
        load({"policy": policy}, runtime=runtime)


def test_a_value_that_chatlearn_never_reads_may_be_anything(load):
    idle = {"sync_frequency": -1, "gpu_memory_utilization": 0}
    models = {
        **ONLINE,
        "reference": FROZEN | idle,
        "ppo_policy": TRAINER | idle | {"cliprange_value": 0, "dpo_weight": 0},
    }
    config = load(models, runtime={"eval_episode_interval": -1, "generation_batch_size": -1})
    assert config == load(ONLINE, runtime={"eval_episode_interval": 0})
    with pytest.raises(Refusal, match=r"models\.policy\.sync_frequency"):
        load({**ONLINE, "policy": FROZEN | {"sync_frequency": -1}})
