import pytest
import yaml

from conf.errors import Refusal
from conf.load import load_config, options, reload_config
from conf.redaction import REDACTED
from conf.secrets import public_settings, scrub
from flows.launch.resuming import check_no_secret_is_missing
from flows.plan.hardware import plan_for


@pytest.mark.parametrize("group", ["experiment", "workflow", "cluster", "network"])
@pytest.mark.slow
def test_every_shipped_file_loads_plans_and_survives_storage(group):
    for name in options(group):
        settings = [f"+experiment={name}"] if group == "experiment" else ["+experiment=tiny", f"{group}={name}"]
        if name in ("calculator", "mixture"):  # its user names the export of the SFT
            settings.append(f"models.policy.path={load_config(['+experiment=calculator_sft']).models['policy'].path}")
        config = load_config(settings)
        takes_the_gpu_that_it_finds = name.startswith(("gsm8k", "code_gpu", "geometry3k"))
        assert plan_for(config).fits is (None if takes_the_gpu_that_it_finds else True), name
        if takes_the_gpu_that_it_finds:
            assert plan_for(load_config([*settings, "cluster.gpu_memory_gb=48"])).fits, name
        assert reload_config(yaml.safe_load(yaml.safe_dump(public_settings(config)))) == config


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("runtime.num_episodes=3", ["no setting 'runtime.num_episodes'", "'num_episode'"]),
        ("+runtime.num_episodes=3", ["no setting 'runtime.num_episodes'"]),
        ("+nonsense=1", ["no setting 'nonsense'"]),
        ("models.polcy.path=x", ["models.polcy", "'policy'", "+models"]),
        ("runtime.num_episode=many", ["runtime.num_episode", "'many'"]),
        ("runtime.num_episode=0", ["runtime.num_episode is 0", "at least 1"]),
        ("sampling.temperature=nan", ["sampling.temperature", "finite"]),
        ("runtime.offload=alwys", ["runtime.offload", "'always'"]),
        ("workflow=grp", ["no workflow 'grp'", "'grpo'"]),
        ("models.policy.optimizer.rate=1", ["models.policy.optimizer.rate", "lr"]),
        ("models.policy=3", ["models"]),
        ("runtime.seed.x=1", ["runtime.seed"]),
        ("~runtime.seed", ["removes nothing"]),
        ("models.policy.lora.rank=8", ["would do nothing", "models.ppo_policy.lora.rank"]),
        ("models.ppo_policy.lora.targets=q_proj,v_proj", ["is a list", "targets=[A,B]"]),
        ("data.mix=1", ["is a list"]),
        ("runtime.seed", ["key=value"]),
        ("runtime.colocation=[a,", ["runtime.colocation", "well-formed"]),
        ("runtime.exp_name=${oc.env:ROTA_NOT_SET}", ["ROTA_NOT_SET"]),
    ],
)
def test_a_bad_setting_is_refused_with_cause_and_mend(override, words):
    with pytest.raises(Refusal) as refusal:
        load_config(["+experiment=tiny", override])
    assert all(word in str(refusal.value) for word in words), refusal.value
    assert len(str(refusal.value).splitlines()) <= 3


@pytest.mark.parametrize("name", ["données d'été", "a=b,c (1)", "日本語", "run #2"])
def test_a_path_needs_no_quoting_for_hydra(name, tmp_path):
    assert load_config([f"runtime.output_dir={tmp_path / name}"]).runtime.output_dir == str(tmp_path / name)


def test_one_text_stands_for_a_list_of_one():
    config = load_config(["sampling.stop=</answer>", "runtime.colocation=policy,reference"])
    assert (config.sampling.stop, config.runtime.colocation) == (["</answer>"], "policy,reference")


def test_entries_are_added_and_removed():
    config = load_config(
        ["+models.judge.function=math", "~workflow.stages.value", "workflow.sync={}", "network.env.A=1"]
    )
    assert (config.models["judge"].function, config.models["judge"].num_gpu) == ("math", 1)
    assert ("value" in config.workflow.stages, config.workflow.sync, config.network.env) == (False, {}, {"A": 1})


def test_an_entry_point_does_not_run_another_workflows_experiment_in_silence(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\ndefaults: [{override /workflow: rloo}]\n")
    assert load_config(["+experiment=tiny"], workflow="grpo").workflow.name == "grpo"
    assert load_config(["+experiment=mine"], str(tmp_path)).workflow.name == "rloo"
    assert load_config(["+experiment=mine", "workflow=ppo"], str(tmp_path), "ppo").workflow.name == "ppo"
    with pytest.raises(Refusal, match="'rloo'"):
        load_config(["+experiment=mine"], str(tmp_path), "ppo")


def test_secrets_are_never_stored_and_come_back_from_their_variables(monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "from-the-environment")
    config = load_config(
        [
            "+network.env.HF_TOKEN=typed-on-the-line",
            "+models.reward.call.args.key=${oc.env:JUDGE_TOKEN}",
            "models.reward.url=http://me:hunter2hunter2@localhost/score?api_key=in-the-query",
            "models.policy.sglang.args=[--api-key,after-the-flag]",
        ]
    )
    secrets = ["from-the-environment", "typed-on-the-line", "hunter2hunter2", "in-the-query", "after-the-flag"]
    stored = yaml.safe_dump(public_settings(config))
    assert not [secret for secret in secrets if secret in stored + scrub(" ".join(secrets), config)]
    again = reload_config(yaml.safe_load(stored))
    assert again.models["reward"].call.args == {"key": "from-the-environment"}
    assert again.network.env == {"HF_TOKEN": REDACTED}
    with pytest.raises(Refusal, match="Give it again"):
        check_no_secret_is_missing(again)


def test_text_that_looks_like_an_interpolation_is_stored_as_text():
    config = load_config()
    config.models["reward"].call.args = {"pattern": r"\${x} ${oc.env:HOME} \d"}
    assert reload_config(public_settings(config)) == config
