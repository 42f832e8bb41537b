"""The device is what torch can use, and `engine=auto` is what can serve the model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.cluster import connect
from flows.launch.prepare import prepare
from flows.plan import gpus
from flows.plan.hardware import embedded_hardware, plan_for
from flows.plan.render import as_json, as_text
from flows.store.directory import RunDirectory
from stages.backends.sglang import interpreter
from stages.backends.sglang.server import server_flags
from stages.engines.base import RankContext
from stages.engines.settings import EngineSettings
from stages.processes.remote import Node
from tests.support.in_process import resume, run, tiny
from tests.support.planning import planned, printed
from tests.support.processes import SGLANG_PYTHON

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
ONE_EPISODE = ["runtime.num_episode=1", "runtime.eval_data_path=null", "runtime.offload=never", "workflow=sft"]


def card(name="RTX 4090", gib=24, capability=(8, 9), error=None):
    return {"name": name, "bytes": gib * 2**30, "capability": list(capability), "error": error}


def report(*cards, cuda="13.0", warning=None):
    return {"torch": "2.13.0+cu130" if cuda else "2.13.0+cpu", "cuda": cuda, "gpus": list(cards), "warning": warning}


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """A machine of 16 GB on which `nvidia-smi` lists a GPU, and nothing hides it."""
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho '0, GPU-aaaa, 24564'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("flows.plan.hardware.host_memory", lambda: 15.3 * 2**30)
    monkeypatch.delenv("ROTA_SGLANG_PYTHON", raising=False)
    gpus._ask_torch.cache_clear()
    yield
    gpus._ask_torch.cache_clear()


@pytest.fixture
def torch_reports(nvidia_smi, tmp_path, monkeypatch):
    """Puts a program with a given answer in the place of the probe."""

    def answer(found):
        (tmp_path / "probe.py").write_text(f"print({json.dumps(found)!r})")
        monkeypatch.setattr(gpus, "PROBE", tmp_path / "probe.py")
        gpus._ask_torch.cache_clear()

    return answer


@pytest.fixture
def python_with(tmp_path, monkeypatch):
    """Makes this process seem to run on an interpreter that has SGLang with these architectures, or none."""

    def make(*architectures, compilers=True):
        folder = tmp_path / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        packages = next(folder.glob("lib/*/site-packages"))
        if architectures:
            (packages / "sglang" / "srt" / "models").mkdir(parents=True)
            (packages / "sglang" / "srt" / "models" / "all.py").write_text(f"EntryClass = [{', '.join(architectures)}]")
            (packages / "torch-2.14.1.dist-info").mkdir()
            (packages / "torch-2.14.1.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.14.1\n")
        monkeypatch.setenv("CUDA_HOME", str(folder))
        monkeypatch.setenv("CXX", "sh")
        if compilers:
            (folder / "bin" / "nvcc").touch(mode=0o755)
        own = interpreter.sglang_python
        python = str(folder / "bin" / "python")
        monkeypatch.setattr(interpreter, "sglang_python", lambda model: own(model) if model.sglang.python else python)
        return python

    return make


def model_folder(folder, **changes):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 260, "hidden_size": 256}
    config |= {"num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 64}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | changes))
    return f"models.policy.path={folder}"


def launch(config):
    with prepare(config, embedded_hardware(config)) as prepared:
        return prepared.plan


def test_the_real_torch_is_asked_and_not_nvidia_smi(nvidia_smi, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aaaa")  # which no real machine has
    hardware = planned("+experiment=tiny")["hardware"]
    assert hardware["device"] == "cpu"
    assert "The installed torch" in hardware["gpu_obstacle"]


@pytest.mark.parametrize(
    ("found", "cause", "command"),
    [
        (report(cuda=None), "built without CUDA", "pip install torch===2.13.0"),
        (report(warning="The NVIDIA driver on your system is too old"), "too old", "--torch-backend=auto"),
        (report(card("Tesla V100", 16, (7, 0), NO_KERNEL)), "Tesla V100", "--torch-backend=cu126"),
        (report(card("RTX 5090", 32, (12, 0), NO_KERNEL), cuda="12.6"), "no kernel image", "--torch-backend=auto"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_left_alone_or_refused_with_the_mend(
    torch_reports, tmp_path, warned, found, cause, command
):
    torch_reports(found)
    assert launch(tiny(tmp_path / "run", *ONE_EPISODE, "cluster.device=auto")).hardware.device == "cpu"
    with pytest.raises(Refusal, match="made for GPUs") as refusal:
        launch(load_config(["+experiment=gsm8k", f"runtime.output_dir={tmp_path}/refused"]))
    assert not (tmp_path / "refused").exists()
    for text in (
        warned(),
        str(refusal.value),
        printed("+experiment=tiny"),
        planned("+experiment=gsm8k")["launch_needs"][0],
    ):
        assert cause in text
        assert command in text


def test_a_probe_that_crashes_is_an_obstacle_too(nvidia_smi, tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    monkeypatch.setattr(gpus, "PROBE", tmp_path / "probe.py")
    assert "libcudnn.so.9" in gpus.find_gpus(None).obstacle


@pytest.mark.parametrize("visible", ["", "-1"])
def test_gpus_that_the_user_hides_are_no_obstacle(torch_reports, visible):
    torch_reports(report(cuda=None))
    assert gpus.find_gpus(visible) == gpus.Gpus()


def test_an_old_card_beside_new_ones_is_left_out(torch_reports):
    torch_reports(report(card(), card(gib=16), card("GT 1030", 2, (6, 1), NO_KERNEL)))
    hardware = embedded_hardware(load_config(["+experiment=tiny"]))
    assert (hardware.device, hardware.nodes, hardware.slot_bytes) == ("cuda", (2,), 16 * 2**30)


@pytest.mark.parametrize("place", [0, 1])
def test_no_usable_gpu_is_dropped_for_an_unusable_one_before_it(torch_reports, place):
    cards = [card(), card()]
    cards.insert(place, card("GT 1030", 2, (6, 1), NO_KERNEL))
    torch_reports(report(*cards))
    with pytest.raises(Refusal, match=rf"(?s)GPU {place} .*GT 1030.*CUDA_VISIBLE_DEVICES"):
        embedded_hardware(load_config(["+experiment=tiny"]))


def test_a_joined_clusters_gpus_count_only_where_torch_can_use_them(torch_reports, monkeypatch):
    monkeypatch.setattr(connect, "live_nodes", lambda: [{"Resources": {"GPU": 2, "CPU": 16}}])
    monkeypatch.setattr(connect, "machines", lambda _: [Node("", "", 16, None)])
    monkeypatch.setattr(connect, "_on_a_gpu_node", lambda function, argument: function(argument))
    torch_reports(report(card(), card()))
    assert (connect.survey("auto").nodes, connect.survey("auto").slot_bytes) == ((2,), 24 * 2**30)
    torch_reports(report(cuda=None))
    assert (connect.survey("auto").device, connect.survey("auto").nodes) == ("cpu", (16,))
    with pytest.raises(Refusal, match="pip install torch"):
        connect.survey("cuda")


def test_a_run_that_is_on_gpus_goes_on_without_one_only_if_asked(tmp_path):
    run(tmp_path, *ONE_EPISODE, "cluster.device=auto")
    file = tmp_path / "plan.json"
    file.write_text(file.read_text().replace('"device": "cpu"', '"device": "cuda"'))
    with pytest.raises(Refusal, match=r"(?s)is on GPUs.*cluster.device=cpu"):
        resume(tmp_path, "runtime.num_episode=2")
    resume(tmp_path, "runtime.num_episode=2", "cluster.device=cpu")
    assert RunDirectory(tmp_path).finished_episodes() == 2


@pytest.mark.parametrize(
    ("architectures", "compilers", "gpu", "changes", "engine", "reason"),
    [
        (["LlamaForCausalLM"], True, card(), {}, "sglang bf16", "SGLang is installed"),
        (["LlamaForCausalLM"], True, card(), {"head_dim": 96}, "sglang bf16", "SGLang is installed"),
        ([], True, card(), {}, "sampler bf16", "pip install sglang==0.5.23"),
        (["LlamaForCausalLM"], False, card(), {}, "sampler bf16", "nvcc"),
        (["Qwen2ForCausalLM"], True, card(), {}, "sampler bf16", "no implementation of LlamaForCausalLM"),
        (["LlamaForCausalLM"], True, card(), {"hidden_size": 64}, "sampler bf16", "heads are 16 wide"),
        (["LlamaForCausalLM"], True, card("Tesla T4", 15, (7, 5)), {}, "sampler fp32", "fp32"),
    ],
)
def test_auto_takes_sglang_where_it_can_serve_and_the_plan_says_why(
    torch_reports, python_with, tmp_path, architectures, compilers, gpu, changes, engine, reason
):
    torch_reports(report(gpu))
    python_with(*architectures, compilers=compilers)
    config = load_config(["+experiment=tiny", "workflow=grpo", model_folder(tmp_path / "model", **changes)])
    for plan in (plan_for(config), plan_for(config, embedded_hardware(config))):
        policy = as_json(plan)["models"]["policy"]
        assert f"{policy['engine']} {policy['dtype']}" == engine
        assert reason in policy["engine_reason"]
        assert policy["engine_reason"] in as_text(plan)


@pytest.mark.parametrize(("experiment", "gib"), [("tiny", 8), ("sentiment", 8), ("gsm8k", 45), ("lora_24gb", 22)])
def test_the_experiments_for_one_gpu_fit_with_no_sglang_on_a_host_of_16_gb(torch_reports, python_with, experiment, gib):
    torch_reports(report(card(gib=gib)))
    python_with()
    host = [] if experiment == "gsm8k" else ["cluster.host_memory_gb=15.3"]
    plan = planned(f"+experiment={experiment}", *host)
    assert (plan["hardware"]["device"], plan["models"]["policy"]["engine"]) == ("cuda", "sampler")
    assert not [shortfall for shortfall in plan["shortfalls"] if host or "host memory" not in shortfall]
    assert not [need for need in plan["launch_needs"] if "SGLang" in need]


@pytest.mark.parametrize(
    ("gib", "device", "engine"),
    [(1.9, "cpu", "sampler"), (3.7, "cpu", "sampler"), (7.6, "cuda", "sampler"), (9.7, "cuda", "sglang")],
)
def test_the_demo_fits_on_a_machine_with_sglang_whatever_the_size_of_its_gpu(
    torch_reports, python_with, gib, device, engine
):
    torch_reports(report(card(gib=gib)))
    python_with("GPT2LMHeadModel")
    config = load_config(["+experiment=sentiment"])
    for plan in (plan_for(config), plan_for(config, embedded_hardware(config))):
        assert (plan.fits, plan.hardware.device, plan.models["policy"].spec.kind) == (True, device, engine)
        assert ("too few for this run" in as_text(plan)) == (device == "cpu")
    assert planned("+experiment=sentiment", "cluster.device=cuda")["hardware"]["device"] == "cuda"


@pytest.mark.parametrize("asked", ["engine=sglang", "sglang.python={python}"])
def test_sglang_that_is_asked_for_and_absent_is_refused(torch_reports, python_with, tmp_path, asked):
    torch_reports(report(card()))
    setting = "models.policy." + asked.format(python=python_with())
    with pytest.raises(Refusal, match="has no SGLang"):
        launch(
            tiny(tmp_path / "run", model_folder(tmp_path / "model"), setting, "cluster.device=auto", "workflow=grpo")
        )


def test_a_plan_for_other_machines_does_not_depend_on_what_this_one_lacks(torch_reports, python_with):
    torch_reports(report(card("Tesla T4", 15, (7, 5))))
    python_with()
    for cluster in ("1x8", "4x8"):
        policy = planned("+experiment=gsm8k", f"cluster={cluster}")["models"]["policy"]
        assert (policy["engine"], policy["dtype"]) == ("sglang", "bf16")
        assert "taken to be installed" in policy["engine_reason"]


@pytest.mark.parametrize(
    ("changes", "triton"),
    [({}, False), ({"hidden_size": 64}, True), ({"head_dim": 96}, True), ({"head_dim": 24, "kv_lora_rank": 8}, False)],
)
def test_heads_that_flashinfer_rejects_get_sglangs_triton_kernels(tmp_path, changes, triton):
    overrides = [model_folder(tmp_path / "model", **changes), "models.policy.engine=sglang", "cluster=1x8"]
    config = load_config(["+experiment=tiny", "workflow=grpo", *overrides])
    flags = server_flags(
        plan_for(config).models["policy"].spec, RankContext(EngineSettings.of(config), Path(), "cuda"), Path()
    )
    assert ("--attention-backend=triton" in flags) == triton


@pytest.mark.long
@pytest.mark.skipif(not Path(SGLANG_PYTHON).exists(), reason="no SGLang: run `make sglang`")
def test_the_architectures_that_are_read_from_sglangs_files_cover_its_registry():
    program = "from sglang.srt.models.registry import ModelRegistry as r; print(*r.get_supported_archs())"
    variables = os.environ | {"SGLANG_USE_CPU_ENGINE": "1"}
    registered = set(
        subprocess.check_output([SGLANG_PYTHON, "-c", program], env=variables, text=True).splitlines()[-1].split()
    )
    config = load_config([f"models.policy.sglang.python={SGLANG_PYTHON}"])
    read = interpreter.find_installs(config)[SGLANG_PYTHON].architectures
    assert {"LlamaForCausalLM", "GPT2LMHeadModel"} <= registered <= read
    assert "GPTNeoXForCausalLM" not in read
