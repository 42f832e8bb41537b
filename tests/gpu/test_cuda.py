"""What only a GPU can show. Each check runs in processes of its own, one for each GPU, and needs no Ray or Prefect."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from conf.errors import Refusal
from conf.schema import ModelConfig
from conf.schema.sglang import SglangConfig
from stages.distributed.process_group import open_store
from stages.distributed.transfer import Channel, checksums
from stages.engines.sglang import check_sglang
from stages.models.packing import has_flash
from tests.engines.support import (
    WorkerGroup,
    assert_close,
    batch_of,
    first_gradients,
    make,
    sample,
    sample_batch,
    save_model,
    saved,
    state_of,
    train,
    weights_of,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
PROMPTS = list(sample_batch()["prompt_ids"])


def run(function, *args, ranks=1, device="cuda", **settings):
    worker_group = WorkerGroup(ranks, device)
    try:
        return worker_group.run(function, *args, device=device, **settings)
    finally:
        worker_group.close()


def gradients(*args, **settings):
    trainer = make("trainer", *args, runtime={"train_micro_batch_size": 3}, **settings)
    train(trainer, entropy=True)
    return first_gradients(trainer), trainer.meter


@pytest.fixture(scope="module")
def on_cpu():
    return run(gradients, device="cpu")[0][0]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=two_gpus)])
@pytest.mark.parametrize(
    "settings",
    [*({"zero_stage": stage} for stage in range(4)), {"zero_stage": 3, "optimizer": {"offload": True}}],
    ids=str,
)
def test_fp32_gradients_equal_the_cpus(on_cpu, ranks, settings):
    assert_close(run(gradients, ranks=ranks, **settings)[0][0], on_cpu)


@two_gpus
def test_tensor_parallel_gradients_equal_the_cpus(on_cpu):
    assert_close(run(gradients, ranks=2, tensor_model_parallel_size=2)[0][0], on_cpu)


def through_flash_attention(**settings):
    assert has_flash(torch.zeros(16, dtype=torch.bfloat16, device="cuda"))
    return gradients(dtype="bf16", **settings)[0]


def test_bf16_gradients_through_flash_attention(on_cpu):
    for name, found in run(through_flash_attention)[0].items():
        assert (found - on_cpu[name]).norm() < 0.05 * on_cpu[name].norm(), name


@two_gpus
@pytest.mark.parametrize("stage", [0, 3])
def test_collectives_are_timed(tmp_path, stage):
    for _, meter in run(gradients, save_model(tmp_path, hidden_size=1024), ranks=2, zero_stage=stage):
        assert meter.transmit_s > 0


def sampled_by_graphs(dtype, tolerance, **settings):
    trainer = make("trainer", dtype=dtype, **settings)
    sampler = make("sampler", dtype=dtype, source="trainer", shared=trainer, generation_batch_size=5, **settings)
    for _ in range(2):
        generated = sample(sampler, PROMPTS, max_new_tokens=300, temperature=0.7)
        assert sampler.cache._graphs
        expected = trainer.logprobs(batch_of(PROMPTS, generated.response_ids), 0.7)
        assert abs(generated.logprobs.values - expected.values).mean() < tolerance
        train(trainer)
        trainer.offload(["weights"])
        squatters = [torch.full((4096,), torch.nan, device="cuda") for _ in range(200)]  # where the weights were
        trainer.onload(["weights"])
        del squatters


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
def test_graphs_follow_the_weights(dtype, tolerance):
    run(sampled_by_graphs, dtype, tolerance)


def offloaded(path, place, **settings):
    trainer = make("trainer", path, dtype="bf16", runtime={"offload_to": place}, **settings)
    other = make("frozen", device="cuda")
    train(trainer)
    before, weights, sizes = state_of(trainer), weights_of(trainer), trainer.measured_bytes()
    other.logprobs(sample_batch(), 1.0)
    held = torch.cuda.memory_allocated()
    with ThreadPoolExecutor(1) as pool:
        for move in (trainer.offload, trainer.onload):
            moving = pool.submit(move, ["weights", "optimizer"])
            other.logprobs(sample_batch(), 1.0)
            moving.result()
            if not trainer.resident:
                assert held - torch.cuda.memory_allocated() >= sizes["weights"] + sizes["optimizer"]
                assert place == "disk" or trainer.buffers["weights"]._host.is_pinned()
    assert_close(state_of(trainer), before, 0)
    folder = saved(trainer)
    assert not train(trainer, 1).skipped
    trainer.restore(folder)
    assert_close(weights_of(trainer), weights, 0)


@pytest.mark.parametrize(("stage", "place"), [(0, "host"), (2, "disk"), (3, "host")])
def test_offload_frees_the_gpu(tmp_path, stage, place):
    """Each ZeRO stage keeps its state elsewhere, and an offload must bring all of it back."""
    run(offloaded, save_model(tmp_path, hidden_size=1024), place, zero_stage=stage)


def served(path, tp_size, **settings):
    """As in an episode: the server's memory goes for the update, and a sync fills its weights again."""
    trainer = make("trainer", path, dtype="bf16", zero_stage=3, optimizer={"lr": 1e-4}, **settings)
    settings |= {"tensor_model_parallel_size": tp_size, "sglang": SglangConfig(memory_fraction=0.3)}
    with closing(make("sglang", path, dtype="bf16", source="trainer", **settings)) as policy:
        prompts = PROMPTS if policy.server else []
        for version in (1, 2):
            dist.barrier()  # only the first rank waits for the server
            free, total = torch.cuda.mem_get_info()
            policy.offload(policy.spec.parts)
            dist.barrier()
            assert not policy.server or torch.cuda.mem_get_info()[0] - free > 0.1 * total
            train(trainer, version)
            policy.onload(["weights"])
            policy.receive_weights(trainer.weight_buckets(), version)
            policy.onload(["kv_cache"])
            generated = sample(policy, prompts, temperature=0.7)
            expected = trainer.logprobs(batch_of(prompts, generated.response_ids), 0.7)
            assert not prompts or abs(generated.logprobs.values - expected.values).mean() < 3e-2


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=two_gpus)])
def test_sglang_frees_its_memory_and_takes_new_weights(tmp_path, ranks):
    try:
        check_sglang(ModelConfig())
    except Refusal:
        pytest.skip("needs SGLang, here or in $ROTA_SGLANG_PYTHON")
    # Heads of a width that its kernels have, and a cache that is large for each token.
    path = save_model(tmp_path, hidden_size=1024, num_attention_heads=8, num_key_value_heads=8, intermediate_size=1024)
    run(served, path, ranks, ranks=ranks)


def broadcast(port, through, device):
    model, channel = make("frozen", device=device), Channel("127.0.0.1", port, dist.get_rank(), 2, through, 60)
    bucket = next(model.weight_buckets())
    assert checksums(bucket) == checksums([(name, tensor.cpu()) for name, tensor in bucket])
    if dist.get_rank():
        for _, tensor in bucket:
            tensor.zero_()
        model.receive_weights(channel.receive(), 1)
    else:
        channel.send([bucket])
    channel.close()
    return weights_of(model)


@two_gpus
@pytest.mark.parametrize("through", ["cuda", "cpu"])
def test_a_channel_carries_weights(through):
    assert_close(*run(broadcast, open_store("127.0.0.1"), through, ranks=2), 0)
