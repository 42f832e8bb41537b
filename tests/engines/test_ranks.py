"""Two ranks over gloo, against one. The functions without `test_` run on every rank of the pair."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from conf.schema import Config
from stages.backends.sglang.engine import SglangEngine
from stages.batch import LazyRagged
from stages.distributed import transfer, zero
from stages.distributed.process_group import open_store
from stages.distributed.transfer import WeightChannel
from stages.engines.base import EngineLost, Meter, RankContext, StaleWeights
from stages.engines.settings import EngineSettings
from stages.worker.worker import Worker
from tests.engines import test_passes
from tests.engines.support import (
    WorkerGroup,
    assert_close,
    assert_same_step,
    batch_of,
    first_gradients,
    loss_for,
    make,
    resumed,
    sample,
    sample_batch,
    save_model,
    spec_of,
    state_of,
    stepped,
    train,
    weights_of,
)

pytestmark = pytest.mark.usefixtures("alone")
TP = {"tensor_model_parallel_size": 2}


@pytest.fixture(scope="module")
def worker_groups():
    """DeepSpeed allows one TP size in a process, so each size has its own pair."""
    started = {1: WorkerGroup(2), 2: WorkerGroup(2)}
    yield started
    for worker_group in started.values():
        worker_group.close()


@pytest.fixture
def on_pair(worker_groups):
    def run(function, *args, **settings):
        size = settings.get("tensor_model_parallel_size", 1)
        if not worker_groups[size].pipes:
            worker_groups[size] = WorkerGroup(2)
        return worker_groups[size].run(function, *args, **settings)

    return run


@pytest.mark.parametrize("micro", [1, 2, 4])
@pytest.mark.parametrize("stage", range(4))
def test_gradients_depend_on_neither_ranks_nor_micro_batches(on_pair, stage, micro):
    """A mean of micro-batches' means would weigh tokens by how the rows were split."""
    path = {1: "random:gpt2", 2: "random:llama", 4: "random:qwen2"}[micro]
    settings = {"zero_stage": stage, "runtime": {"train_micro_batch_size": micro, "bucket_mb": 0.05}}
    found = [*on_pair(stepped, sample_batch(), path, **settings), stepped(sample_batch(), path, **settings)]
    assert_same_step(found, stepped(sample_batch(), path))


def responses_read():
    batch, read = sample_batch(), set()
    responses = batch["response_ids"]
    source = mock.Mock(read_rows=lambda rows: read.update(rows.tolist()) or responses.read_rows(rows))
    lazy = batch.with_columns(response_ids=LazyRagged.of(source, responses.lengths, responses.empty))
    make("trainer").step(lazy, loss_for(batch))
    return read


def test_a_rank_reads_only_its_share_of_the_responses(on_pair):
    one, other = on_pair(responses_read)
    assert sorted([*one, *other]) == list(range(len(sample_batch())))


@pytest.mark.parametrize("stage", range(4))
def test_unequal_micro_batch_counts_and_an_idle_rank(on_pair, stage):
    """Ranks with unequal numbers of micro-batches would hang in a collective. One long row balances five short ones."""
    uneven = batch_of([[9] * 40, *([row] for row in range(5))], [[7] * 20, *[[8, 9]] * 5])
    for batch in (uneven, uneven.select([0])):
        found = on_pair(stepped, batch, zero_stage=stage, runtime={"train_micro_batch_size": 1})
        assert_same_step(found, stepped(batch))


@pytest.mark.parametrize(
    "settings",
    [
        {"zero_stage": 3, "gradient_checkpointing": True},
        {"zero_stage": 3, "head": "value"},
        {"zero_stage": 3, "runtime": {"fast_paths": False}},
        {"zero_stage": 3, "lora": {"rank": 3}, "gradient_checkpointing": True, "head": "score"},
        {"zero_stage": 2, "lora": {"rank": 3}},
        *({"zero_stage": stage, "optimizer": {"offload": True}} for stage in (1, 2, 3)),
        *({"zero_stage": stage, **TP} for stage in range(3)),
        {"head": "value", "gradient_checkpointing": True, **TP},
    ],
    ids=str,
)
def test_options_change_no_gradient(on_pair, settings):
    same = {name: settings[name] for name in ("head", "lora") if name in settings}
    settings = {"runtime": {"train_micro_batch_size": 2}, **settings}
    assert_same_step(
        on_pair(stepped, sample_batch(), "random:qwen2", **settings), stepped(sample_batch(), "random:qwen2", **same)
    )


def test_tensor_parallel_norms_inside_attention(on_pair, tmp_path):
    path = save_model(tmp_path, "qwen3", head_dim=8)
    assert_same_step(on_pair(stepped, sample_batch(), path, **TP), stepped(sample_batch(), path))


def exported(folder, path, **settings):
    trainer = make("trainer", path, runtime={"bucket_mb": 0.1}, optimizer={"eps": 1e-3}, **settings)
    train(trainer)
    trainer.export(folder)
    return weights_of(trainer), [[tensor.nbytes for _, tensor in bucket] for bucket in trainer.weight_buckets()]


@pytest.mark.parametrize("settings", [{"zero_stage": 3}, TP], ids=str)
def test_shards_leave_as_whole_tensors(on_pair, tmp_path, settings):
    """ZeRO-3 must send whole tensors, not its shards."""
    expected, sizes = exported(tmp_path / "one", "random:qwen2")
    assert len(sizes) > 2
    assert all(sum(bucket) <= 0.1 * 2**20 for bucket in sizes)
    for weights, found_sizes in on_pair(exported, tmp_path / "two", "random:qwen2", **settings):
        assert_close(weights, expected)
        assert found_sizes == sizes
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "two")
    assert_close({name: parameter.data for name, parameter in model.named_parameters()}, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def with_and_without_offload(place, **settings):
    moved, kept = (make("trainer", runtime={"offload_to": place}, **settings) for _ in "ab")
    for seed in range(3):
        assert train(moved, seed) == train(kept, seed)
        for _ in range(2):  # the second time nothing has changed, and nothing is written
            moved.logprobs(sample_batch(), 1.0)
            moved.offload(["weights", "optimizer"])
            held = [weight.held for weight in moved.network.weights.values()]
            assert not any(tensor.untyped_storage().nbytes() for tensor in held)
            with ThreadPoolExecutor() as pool:
                arrival = pool.submit(moved.onload, ["optimizer", "weights"])
                kept.logprobs(sample_batch(), 1.0)
                arrival.result()
    assert_close(state_of(moved), state_of(kept), 0)
    assert_close(weights_of(moved), weights_of(kept), 0)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", range(4))
def test_offload_between_steps_changes_nothing(on_pair, stage, dtype):
    """Each ZeRO stage keeps its state elsewhere, and an offload must bring all of it back."""
    on_pair(with_and_without_offload, "disk", zero_stage=stage, dtype=dtype)
    with_and_without_offload("host", zero_stage=stage, dtype=dtype)


@pytest.mark.parametrize(
    "settings", [*({"zero_stage": stage} for stage in range(4)), TP, {"zero_stage": 2, **TP}], ids=str
)
def test_a_checkpoint_restores_on_any_layout(on_pair, settings):
    """A checkpoint tied to its rank count would lose the optimizer on another layout."""
    (of_two, expected), _ = on_pair(resumed, None, **settings)
    assert_close(on_pair(resumed, of_two, **settings)[0][1], expected, 0)
    assert_close(resumed(of_two, zero_stage=3 - settings.get("zero_stage", 3))[1], expected)
    assert_close(on_pair(resumed, resumed(None)[0], **settings)[0][1], expected)


@pytest.mark.parametrize(
    "settings", [{}, {"zero_stage": 2}, {"zero_stage": 3}, {"zero_stage": 3, "lora": {"rank": 2}}], ids=str
)
def test_bf16_resumes_bit_for_bit(on_pair, settings):
    (folder, expected), _ = on_pair(resumed, None, dtype="bf16", **settings)
    assert_close(on_pair(resumed, folder, dtype="bf16", **settings)[0][1], expected, 0)


def synced(rows, **settings):
    trainer = make("trainer", optimizer={"eps": 1e-3}, **settings)
    frozen, sampler = make("frozen", generation_batch_size=2, **settings), make("sampler", **settings)
    batch = sample_batch().select(rows[dist.get_rank()])
    frozen.logprobs(batch, 1.0)
    train(trainer)
    for receiver in (frozen, sampler):
        receiver.receive_weights(trainer.weight_buckets(), 1)
        receiver.offload(receiver.spec.parts)
        receiver.onload(receiver.spec.parts)
    return frozen.logprobs(batch, 1.0), sample(sampler, [[5, 6], [7]]).response_ids.tolist(), frozen.measured_bytes()


@pytest.mark.parametrize(
    ("settings", "rows"), [({"zero_stage": 3}, [[0, 1, 2, 3, 4], []]), (TP, [[0, 1, 2]] * 2)], ids=str
)
def test_sharded_receivers(on_pair, settings, rows):
    for own, (logprobs, tokens, size) in zip(rows, on_pair(synced, rows, **settings), strict=True):
        expected = synced([own])
        assert_close(logprobs, expected[0])
        assert tokens == expected[1]
        assert size["weights"] < 0.7 * expected[2]["weights"]


def prefetched(size):
    """Each step's log-probabilities, and the parameters that inference left whole."""
    plain = zero._config

    def config(*args):
        settings = plain(*args)
        settings["zero_optimization"].update(stage3_prefetch_bucket_size=size, stage3_param_persistence_threshold=100)
        return settings

    with mock.patch.object(zero, "_config", config):
        trainer = make("trainer", "random:qwen2", zero_stage=3, gradient_checkpointing=True)
    logprobs = []
    for seed in range(4):  # DeepSpeed prefetches once it has traced a whole micro-batch
        train(trainer, seed)
        train(trainer, seed)
        logprobs.append(trainer.logprobs(sample_batch(), 1.0).values.tolist())
    return logprobs, [name for name, weight in trainer.network.weights.items() if weight.parameter.numel()]


def test_prefetching_as_on_cuda_changes_nothing_and_leaves_nothing_gathered(on_pair):
    expected = on_pair(prefetched, 0)[0][0]
    assert on_pair(prefetched, 20000) == [(expected, [])] * 2


def as_the_llama_experiments(prefetch_size):
    """bf16, ZeRO-3 and recomputation, with a rank that runs out of rows. Prefetching starts at the second batch."""
    plain = zero._config

    def config(*args):
        settings = plain(*args)
        sizes = {"stage3_prefetch_bucket_size": prefetch_size, "stage3_param_persistence_threshold": 100}
        settings["zero_optimization"].update(sizes)
        return settings

    options = {"dtype": "bf16", "zero_stage": 3, "gradient_checkpointing": True, "optimizer": {"lr": 0.0}}
    with mock.patch.object(zero, "_config", config):
        trainer = make("trainer", runtime={"train_micro_batch_size": 1}, **options)
    return moments_after_uneven_steps(trainer)


def moments_after_uneven_steps(trainer):
    uneven = batch_of([[9] * 40, *([row] for row in range(5))], [[7] * 20, *[[8, 9]] * 5])
    for batch in (uneven, uneven.select([0]), uneven):
        trainer.step(batch, loss_for(batch))
        trainer.logprobs(batch, 1.0)
    return torch.cat([moment.flatten() for _, moment in sorted(first_gradients(trainer).items())])


def test_bf16_zero3_recomputation_prefetch_and_an_idle_rank_give_the_gradients_of_fp32(on_pair):
    """The prefetch size is the one that a GPU gets. bf16 has 8 bits, so each operation is off by up to 0.4%."""
    on_cuda = zero._config(spec_of("trainer", zero_stage=3), RankContext(EngineSettings.of(Config()), Path(), "cuda"))[
        "zero_optimization"
    ]
    found = on_pair(as_the_llama_experiments, on_cuda["stage3_prefetch_bucket_size"])[0]
    assert torch.equal(found, on_pair(as_the_llama_experiments, 0)[0])
    expected = moments_after_uneven_steps(make("trainer", optimizer={"lr": 0.0}))
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("stage", "in_fp32"), [(0, True), (1, False)])
def test_in_bf16_the_gradients_of_many_micro_batches_add_up_in_fp32(stage, in_fp32):
    """128 equal terms of 8 bits each have an exact sum in fp32. In bf16 each addition rounds."""
    batch = batch_of([[9]] * 128, [[7]] * 128)
    settings = {"dtype": "bf16", "zero_stage": stage, "runtime": {"train_micro_batch_size": 1}}
    summed, single = (stepped(rows, **settings)[0]["lm_head.weight"] for rows in (batch, batch.select([0])))
    error = (summed - single).norm() / single.norm()
    assert error < 1e-4 if in_fp32 else error > 1e-3


def synced_by_ipc(calls_answered, **settings):
    """With stand-ins for the server and for the handles. Gives the failure, and how many buffers were offered."""
    trainer = make("trainer", runtime={"bucket_mb": 0.05}, **settings)
    rank_context = RankContext(trainer.settings, Path(), rank=dist.get_rank(), world_size=2)
    server = mock.MagicMock()
    server.folder.__truediv__().read_text.return_value = '""\n""\n'
    server.call.side_effect = [None] * calls_answered + [EngineLost("it has ended")] * 2
    with ExitStack() as patches:
        patches.enter_context(mock.patch("stages.backends.sglang.engine.check_sglang"))
        patches.enter_context(mock.patch("stages.backends.sglang.engine.Server", return_value=server))
        patches.enter_context(mock.patch("torch.cuda.ipc_collect"))
        offer = patches.enter_context(mock.patch("stages.internals.torch.reduce_tensor"))
        offer.return_value = None, [0] * 15
        worker = Worker(Config(), rank_context)
        worker.engines = {"trainer": trainer, "policy": SglangEngine(spec_of("sglang", **settings), rank_context)}
        worker.engines["policy"]._handoff._ipc = True
        failure = worker.perform(Worker.take_from, "policy", "trainer").failure
    return failure.kind, failure.message, offer.call_count


@pytest.mark.parametrize(("calls_answered", "offered"), [(0, 0), (1, 0), (3, 2)])
def test_a_server_lost_in_an_ipc_sync_leaves_no_rank_waiting(on_pair, calls_answered, offered):
    found = on_pair(synced_by_ipc, calls_answered, **TP)
    assert found == [("engine_lost", "EngineLost: it has ended", offered)] * 2


def base_model_of_adapters(**settings):
    trainer = make("trainer", lora={"rank": 2}, **settings)
    reference = make("frozen", shared=trainer, **settings)
    for seed in range(2):
        train(trainer, seed)
        logprobs = reference.logprobs(sample_batch(), 1.0)
    return logprobs, weights_of(trainer)


def test_ranks_with_sharded_weights_may_part_their_samples_into_different_numbers_of_passes(on_pair):
    parted, whole = (on_pair(test_passes.stepped, size, zero_stage=3)[0] for size in (test_passes.LONGEST, 2**14))
    test_passes.assert_alike(parted, whole)


def test_a_reference_shares_a_sharded_lora_trainer(on_pair):
    logprobs, _ = on_pair(base_model_of_adapters, zero_stage=3)[0]
    assert_close(logprobs, make("frozen").logprobs(sample_batch(), 1.0))


def with_a_late_rank(**settings):
    trainer, batch = make("trainer", **settings), sample_batch()
    train(trainer)
    trainer.meter = Meter()

    def loss(*args):
        time.sleep(1.0 * dist.get_rank())
        return loss_for(batch)(*args)

    trainer.step(batch, loss)
    return trainer.meter


@pytest.mark.parametrize("stage", [0, 3])
def test_the_early_rank_is_the_one_that_waits(on_pair, stage):
    early, late = on_pair(with_a_late_rank, zero_stage=stage)
    assert early.wait_s > late.wait_s
    assert early.wait_s > early.transmit_s > 0
    assert early.tokens + late.tokens == 51  # two responses of one group begin with the same token


def broadcast(port, damage):
    channel, buckets = WeightChannel("127.0.0.1", port, dist.get_rank(), 2, "cpu", 60), []
    model = make("frozen", dtype="bf16", runtime={"bucket_mb": 0.05})
    try:
        if dist.get_rank() == 0:
            with pytest.MonkeyPatch.context() as patch:
                if damage:
                    patch.setattr(transfer, "checksums", lambda bucket: [0] * len(bucket))
                return channel.send(model.weight_buckets())
        buckets += channel.receive()
    except StaleWeights as error:
        return str(error)
    finally:
        channel.close()
    return {name: tensor for bucket in buckets for name, tensor in bucket}


def test_a_channel_carries_weights_and_checks_them(on_pair):
    received = on_pair(broadcast, open_store("127.0.0.1"), False)[1]
    assert_close(received, weights_of(make("frozen", dtype="bf16")), 0)
    assert received["lm_head.weight"].dtype == torch.bfloat16
    assert "checksum" in on_pair(broadcast, open_store("127.0.0.1"), True)[1]
