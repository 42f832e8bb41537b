"""The SGLang engine against the real server, which tests/sglang_env/build.sh installs."""

import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch

from conf.errors import Refusal
from conf.schema import Config, ModelConfig, SamplingConfig
from conf.schema.sglang import SglangConfig
from stages.backends.sglang import handoff, server
from stages.backends.sglang.engine import SglangEngine
from stages.backends.sglang.interpreter import check_sglang
from stages.backends.sglang.server import server_environment, server_flags
from stages.engines.base import EngineLost, ModelSpec, NotResident, RankContext, StaleWeights
from stages.engines.settings import EngineSettings
from stages.model_files.folders import model_folder
from tests.engines.support import in_instalments, make
from tests.stages.helpers import ragged, survivors

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("ROTA_SGLANG_PYTHON") or str(ROOT / ".venv-sglang" / "bin" / "python")
needs_sglang = pytest.mark.skipif(
    not Path(PYTHON).exists(), reason="no SGLang: run tests/sglang_env/build.sh, or set $ROTA_SGLANG_PYTHON"
)
PROMPTS = [list(range(10, 50)), [5, 0, 6], [9]]
SAMPLING = SamplingConfig(max_new_tokens=6, temperature=0.7)


def start(scratch, path="random:llama", tp=1, rank=0, world_size=None, args=(), dtype="fp32", config=None):
    settings = ModelConfig(path=path, tensor_model_parallel_size=tp, sglang=SglangConfig(PYTHON, args=list(args)))
    spec = ModelSpec("policy", settings, "sglang", dtype=dtype, source="ppo_policy")
    return SglangEngine(
        spec, RankContext(EngineSettings.of(config or Config()), Path(scratch), rank=rank, world_size=world_size or tp)
    )


def model(seed=None, path="random:llama"):
    """The stored model, or with a seed one whose every weight differs."""
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model_folder(path)).eval().requires_grad_(False)
    if seed is not None:
        random = torch.Generator().manual_seed(seed)
        for weight in network.parameters():
            weight += 0.05 * torch.randn(weight.shape, generator=random)
    return network


def buckets(weights):
    items = list(weights.items() if isinstance(weights, dict) else weights.named_parameters())
    return (items[start : start + 8] for start in range(0, len(items), 8))


def generate(engine, prompts=PROMPTS, sampling=SAMPLING):
    return engine.generate(ragged(prompts, np.int32), np.arange(len(prompts)), sampling)


def gap(engine, network, prompts=PROMPTS, sampling=SAMPLING):
    """The largest difference between the server's log-probabilities and transformers'."""
    generated, gaps = generate(engine, prompts, sampling), []
    for prompt, response, logprobs in zip(prompts, generated.response_ids.tolist(), generated.logprobs, strict=True):
        logits = network(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        expected = (logits / (sampling.temperature or 1)).log_softmax(-1)[range(len(response)), response]
        gaps.append(np.abs(expected.numpy() - logprobs).max())
    return max(gaps)


def tree_of(engine):
    return [psutil.Process(engine.server.pid), *psutil.Process(engine.server.pid).children(recursive=True)]


def stopping_samples():
    """Greedy settings under which some responses end at a string, and what the built-in sampler gives with them."""
    sampler, greedy = make("sampler"), SamplingConfig(max_new_tokens=40, temperature=0)
    text = "".join(sampler.decode(generate(sampler, sampling=greedy).response_ids)[0][2:])
    sampling = replace(greedy, stop=["never", re.search("[!-~]{2}", text)[0]])
    expected = generate(sampler, sampling=sampling)
    assert set(expected.finish_reason) == {"stop", "length"}
    return sampling, expected


def assert_same_samples(found, expected):
    assert (found.response_ids.tolist(), found.finish_reason) == (
        expected.response_ids.tolist(),
        expected.finish_reason,
    )
    assert np.allclose(found.logprobs.values, expected.logprobs.values, atol=1e-4)


@needs_sglang
@pytest.mark.long
@pytest.mark.usefixtures("alone")
def test_the_server_itself_stops_at_a_string_where_the_built_in_sampler_does(tmp_path):
    sampling, expected = stopping_samples()
    with closing(start(tmp_path, config=Config(sampling=sampling))) as engine:
        assert_same_samples(generate(engine, sampling=sampling), expected)
        assert engine.meter.tokens <= sum(map(len, PROMPTS)) + len(expected.response_ids.values)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One server of two ranks. The first port that it is offered is taken."""
    with socket.create_server(("127.0.0.1", 0)) as holder, pytest.MonkeyPatch.context() as patch:
        taken, free_port = [holder.getsockname()[1]], server.free_port
        patch.setattr(server, "free_port", lambda host: taken.pop() if taken else free_port(host))
        engine = start(tmp_path_factory.mktemp("sglang"), tp=2)
        engine.taken_port = None if taken else holder.getsockname()[1]
    tree = tree_of(engine)
    yield engine
    engine.close()
    assert not survivors(tree)


@pytest.fixture
def engine(shared):
    shared.onload(["kv_cache", "weights"])
    shared.receive_weights(buckets(model()), 0)
    return shared


@needs_sglang
@pytest.mark.slow
class TestOneServer:
    def test_a_taken_port_is_passed_over(self, shared):
        """A port that was free when chosen may be taken when the server binds."""
        assert shared.taken_port not in (None, httpx.URL(shared.server.url).port)
        assert gap(shared, model()) < 1e-5

    def test_it_listens_on_loopback_and_wants_a_key_that_is_never_shown(self, engine):
        listeners = [
            link for process in tree_of(engine) for link in process.net_connections() if link.status == "LISTEN"
        ]
        assert {link.laddr.ip for link in listeners} == {"127.0.0.1"}
        assert httpx.get(f"{engine.server.url}/model_info", trust_env=False).status_code == 401
        key = (engine.server.folder / "key.yaml").read_text().split()[-1]
        assert key not in (engine.server.folder / "server.log").read_text()
        assert key not in str([process.cmdline() for process in tree_of(engine)])

    @pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.5, "top_k": 20}, {"temperature": 0.0}])
    def test_logprobs_are_transformers(self, engine, options):
        assert gap(engine, model(), sampling=replace(SAMPLING, **options)) < 1e-5

    def test_a_response_ends_at_the_templates_token_too(self, engine, monkeypatch):
        network = model()
        network.model.embed_tokens.weight[:, 0] = network.lm_head.weight[3, 0] = 10
        engine.receive_weights(buckets(network), 1)
        monkeypatch.setattr(engine.chat, "stop_ids", [2, 3])
        assert generate(engine).response_ids.tolist() == [[3]] * 3

    @pytest.mark.usefixtures("alone")
    def test_a_stage_may_give_stop_strings_that_the_server_was_not_started_for(self, engine):
        sampling, expected = stopping_samples()
        assert_same_samples(generate(engine, sampling=sampling), expected)

    @pytest.mark.usefixtures("alone")
    def test_greedy_instalments_equal_the_built_in_samplers_whole_responses(self, engine):
        sampling, expected = stopping_samples()
        assert_same_samples(in_instalments(engine, PROMPTS, replace(sampling, tokens_per_round=1)), expected)

    def test_a_response_ends_with_its_eos_unless_that_is_ignored(self, engine):
        network = model()
        network.model.embed_tokens.weight[:, 0] = network.lm_head.weight[2, 0] = 10
        engine.receive_weights(buckets(network), 1)
        stopped, endless = generate(engine), generate(engine, sampling=replace(SAMPLING, ignore_eos=True))
        assert (stopped.response_ids.tolist(), stopped.finish_reason) == ([[2]] * 3, ("stop",) * 3)
        assert (endless.response_ids.tolist(), endless.finish_reason) == ([[2] * 6] * 3, ("length",) * 3)
        assert engine.decode(ragged([[36, 2], [999]], np.int32)) == ("A", "")

    def test_threads_may_generate_at_once_and_a_chunk_may_be_empty(self, engine):
        network = model()
        with ThreadPoolExecutor(3) as threads:
            assert max(threads.map(lambda prompt: gap(engine, network, [prompt]), PROMPTS)) < 1e-5
        assert len(generate(engine, []).response_ids) == 0

    def test_a_sync_drops_the_prefix_cache(self, engine):
        """A cached prefix from the old weights must not outlive a sync.

        The first generation leaves the prompts in SGLang's own cache.
        """
        changed = model(seed=1)
        assert gap(engine, changed) > 1e-2
        engine.receive_weights(buckets(changed), 7)
        assert gap(engine, changed) < 1e-5
        assert generate(engine).version == 7

    def test_weights_that_were_set_aside_come_back_with_their_version_and_no_stale_cache(self, engine, tmp_path):
        engine.receive_weights(buckets(model(seed=1)), 3)
        engine.set_aside(tmp_path)
        engine.receive_weights(buckets(model(seed=2)), 5)
        assert gap(engine, model(seed=2)) < 1e-5
        engine.offload(["kv_cache"])
        engine.put_back(tmp_path, 3)
        engine.onload(["kv_cache"])
        assert gap(engine, model(seed=1)) < 1e-5
        assert generate(engine).version == 3

    def test_a_refused_flush_is_an_error(self, engine, monkeypatch):
        """A cached prefix from the old weights must not outlive a sync.

        The real server refuses to flush while a request runs.
        """
        monkeypatch.setattr("stages.backends.sglang.engine.FLUSH_WAIT_S", 0)
        body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}, "stream": True}
        with engine.server._client.stream("POST", f"{engine.server.url}/generate", json=body) as running:
            lines = running.iter_lines()
            next(lines)
            with pytest.raises(RuntimeError, match="refused /flush_cache"):
                engine.offload(["kv_cache"])
            engine.server.call("/abort_request", {"abort_all": True})
        assert engine.resident == {"weights", "kv_cache"}

    def test_released_weights_are_refused_until_a_sync(self, engine):
        """Memory that SGLang gets back holds garbage until it is refilled.

        On a CPU a release keeps the weights, so only the guard can refuse.
        """
        engine.offload(["weights", "kv_cache"])
        with pytest.raises(NotResident):
            engine.receive_weights(buckets(model()), 1)
        engine.onload(["weights", "kv_cache"])
        with pytest.raises(NotResident, match="before a sync"):
            generate(engine)
        engine.offload(["kv_cache"])
        engine.receive_weights(buckets(model(seed=2)), 1)
        with pytest.raises(NotResident, match="kv_cache"):
            generate(engine)
        engine.onload(["kv_cache"])
        assert gap(engine, model(seed=2)) < 1e-5

    def test_a_model_with_no_source_reloads_its_own_weights(self, engine, monkeypatch):
        """Memory that SGLang gets back holds garbage until it is refilled.

        Other weights stand for the garbage that a GPU would hold.
        """
        engine.receive_weights(buckets(model(seed=3)), 0)
        monkeypatch.setattr(engine, "spec", replace(engine.spec, source=None))
        engine.offload(["weights", "kv_cache"])
        engine.onload(["kv_cache", "weights"])
        assert gap(engine, model()) < 1e-5

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            ({"model.norm.weigth": torch.ones(64)}, "unknown"),
            ({"model.norm.weight": None}, "missing"),
            ({"model.norm.weight": torch.ones(63)}, r"shape \[63\]"),
            ({"model.norm.weight": torch.full([64], torch.nan)}, "NaN, such as model.norm.weight"),
        ],
    )
    def test_wrong_weights_raise_and_leave_the_server_alive(self, engine, change, cause):
        """A weight that a sync leaves out, such as a tied head, would stay stale in silence."""
        weights = {
            name: value for name, value in (dict(model().named_parameters()) | change).items() if value is not None
        }
        stream = buckets(weights)
        with pytest.raises(StaleWeights, match=cause):
            engine.receive_weights(stream, 1)
        assert next(stream, None) is None
        with pytest.raises(NotResident):
            generate(engine)

    def test_a_name_that_only_sglang_skips_is_noticed(self, engine, monkeypatch):
        def rename(items):
            return {name.replace("1.self_attn.k_proj", "1.self_attn.key"): value for name, value in items}

        monkeypatch.setattr(engine._handoff, "shapes", rename(engine._handoff.shapes.items()))
        with pytest.raises(StaleWeights, match=r"not set.*layers\.1\.self_attn\.qkv_proj"):
            engine.receive_weights(buckets(rename(model().named_parameters())), 1)

    def test_another_checksum_or_version_is_fatal(self, engine, monkeypatch):
        engine.server.call("/update_weight_version", {"new_version": "5"})
        with pytest.raises(StaleWeights, match="version 5, not 0"):
            generate(engine)
        monkeypatch.setattr(handoff, "checksum", lambda flat: 1)
        with pytest.raises(StaleWeights, match="checksum"):
            engine.receive_weights(buckets(model()), 1)

    def test_the_other_ranks_of_a_replica_only_drain(self, tmp_path):
        follower, stream = start(tmp_path, tp=2, rank=1), buckets(model())
        follower.offload(["weights", "kv_cache"])
        follower.onload(["weights", "kv_cache"])
        follower.receive_weights(stream, 4)
        assert (follower.server, next(stream, None), generate(follower, []).version) == (None, None, 4)


@needs_sglang
@pytest.mark.long
def test_two_replicas_keep_their_own_weights_and_their_deaths_leave_nothing(tmp_path):
    """A port that was free when chosen may be taken when the server binds.

    They start together: one here, whose scheduler is killed, and one in an owner that is killed.
    """
    path = "random:qwen2"  # its head is tied
    program = (
        f"import runpy; test = runpy.run_path({__file__!r}); globals().update(test)\n"
        f"engine = start({str(tmp_path)!r}, {path!r}, rank=1, world_size=2)\n"
        "print('drew', generate(engine).response_ids.tolist(), flush=True); input()\n"
        f"print('gap', gap(engine, model(path={path!r})), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **pipes) as owner,
        closing(start(tmp_path, path, world_size=2)) as engine,
    ):

        def answer(word):
            return next(line.removeprefix(word).strip() for line in owner.stdout if line.startswith(word))

        assert answer("drew") != str(generate(engine).response_ids.tolist())
        engine.receive_weights(buckets(model(1, path)), 1)
        assert gap(engine, model(1, path)) < 1e-5
        owner.stdin.write("\n")
        assert float(answer("gap")) < 1e-5

        theirs, ours = psutil.Process(owner.pid).children(recursive=True), tree_of(engine)
        owner.kill()
        next(process for process in ours if "scheduler" in process.name()).kill()
        with pytest.raises(EngineLost, match="end of its log"):
            generate(engine)
        assert len(theirs) > 3
        assert not survivors(theirs + ours)


@needs_sglang
@pytest.mark.long
def test_a_port_that_is_taken_while_the_model_loads_costs_a_second_start(tmp_path, monkeypatch):
    """A port that was free when chosen may be taken when the server binds.

    On GPT-2, whose matrices SGLang transposes, and in bf16.
    """
    holders, process = [], server.ManagedProcess

    def take_the_port_first(command, **options):
        if not holders:
            holders.append(socket.create_server(("127.0.0.1", int(command[-1].removeprefix("--port=")))))
        return process(command, **options)

    monkeypatch.setattr(server, "ManagedProcess", take_the_port_first)
    with closing(start(tmp_path, "random:gpt2", dtype="bf16")) as engine, holders[0]:
        assert httpx.URL(engine.server.url).port != holders[0].getsockname()[1]
        changed = model(1, "random:gpt2")
        assert gap(engine, changed) > 0.1
        engine.receive_weights(buckets(changed), 1)
        assert gap(engine, changed) < 0.03


@needs_sglang
@pytest.mark.long
def test_a_server_that_cannot_start_shows_its_log(tmp_path):
    with pytest.raises(RuntimeError, match="no-such-flag"):
        start(tmp_path, args=["--no-such-flag"])


def test_an_interpreter_without_sglang_is_refused(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    for python, cause in ((tmp_path / "bin" / "python", "has no SGLang"), (tmp_path / "absent", "not a program")):
        with pytest.raises(Refusal, match=f"(?s){cause}.*engine=torch"):
            check_sglang(ModelConfig(sglang=SglangConfig(str(python))))


@pytest.mark.parametrize(
    ("release", "allocator", "works"),
    [(torch.__version__, "", True), ("1.0.0", "", False), (torch.__version__, "expandable_segments:True", False)],
)
def test_ipc_needs_one_torch_release_and_plain_segments(monkeypatch, release, allocator, works):
    monkeypatch.setattr(handoff, "check_sglang", lambda _: release)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", allocator)
    assert (handoff.ipc_obstacle(ModelSpec("policy", ModelConfig(), "sglang")) is None) == works


def test_on_cuda_a_server_sees_the_gpus_of_its_replica_alone(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    spec = ModelSpec("policy", ModelConfig(tensor_model_parallel_size=2), "sglang", dtype="bf16")
    rank_context = RankContext(
        EngineSettings.of(Config()), Path(), "cuda", rank=2, world_size=4, device_ids=("0", "1", "6", "4")
    )
    environment = server_environment(spec, rank_context)
    assert (environment["CUDA_VISIBLE_DEVICES"], environment.get("RANK")) == ("6,4", None)
    assert {"--tp-size=2", "--dtype=bfloat16", "--enable-memory-saver"} <= set(server_flags(spec, rank_context, Path()))


@needs_sglang
@pytest.mark.long
def test_a_run_evaluates_a_lagging_server_with_the_exported_weights(tmp_path):
    from tests.support.in_process import run
    from tests.support.results import responses

    greedy = ["sampling.eval_temperature=0", "sampling.max_new_tokens=4", "data.eval_limit=4"]
    lagging = ["models.policy.engine=sglang", f"models.policy.sglang.python={PYTHON}", "models.policy.sync_frequency=9"]
    learning = ["models.ppo_policy.optimizer.lr=0.05", "runtime.sample_per_episode=8"]
    trained = run(tmp_path / "run", *greedy, *lagging, *learning)
    export = run(tmp_path / "export", *greedy, "workflow=evaluate", f"models.policy.path={trained.export}")
    assert responses(trained, 3, "eval") == responses(export, 1, "eval") != responses(trained, 0, "eval")
    assert [row["staleness"] for row in trained.metrics.read()] == [0, 1, 2]
