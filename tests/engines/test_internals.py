"""Fails when a library moves a private name that stages/internals uses, above all where that would be silent."""

import ast
import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

import stages
from stages.distributed.process_group import load_deepspeed
from stages.internals import deepspeed as in_deepspeed
from stages.internals import peft as in_peft
from stages.internals import torch as in_torch
from stages.internals import transformers as in_transformers
from tests.engines.support import make, train


def test_no_other_file_reads_a_private_attribute():
    root = Path(stages.__file__).parent
    found = [
        f"{file.relative_to(root)}: {ast.unparse(node)}"
        for package in ("backends", "models", "model_files", "distributed", "metrics")
        for file in (root / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith(("_", "ds_")) and not node.attr.endswith("__")
        if ast.unparse(node.value) not in ("self", "super()")
    ]
    assert not found


def test_flash_attention_takes_its_arguments_in_our_order():
    names = [argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    bounds = ["cum_seq_q", "cum_seq_k", "max_q", "max_k"]
    assert names[:11] == ["query", "key", "value", *bounds, "dropout_p", "is_causal", "return_debug_mask", "scale"]
    assert {"window_size_left", "window_size_right"} <= set(names)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="oneDNN is not used")
def test_onednn_multiplies_by_a_prepacked_weight():
    inputs, weight = torch.arange(8.0).view(2, 4), torch.arange(12.0).view(3, 4)
    assert torch.equal(in_torch.onednn_linear(inputs, in_torch.onednn_weight(weight, 2), None), inputs @ weight.T)


def test_fused_adamw_divides_the_gradients():
    parameter = torch.nn.Parameter(torch.zeros(1))
    parameter.grad = torch.tensor([8.0])
    optimizer = torch.optim.AdamW([parameter], betas=(0.5, 0.5), fused=True)
    in_torch.divide_gradients(optimizer, torch.tensor(4.0))
    optimizer.step()
    assert optimizer.state[parameter]["exp_avg"].item() == 1.0


def test_a_process_groups_options_have_a_deadline():
    assert hasattr(torch._C._distributed_c10d.Backend.Options, "_timeout")


def test_an_ipc_handle_names_its_device_where_we_change_it():
    assert list(inspect.signature(rebuild_cuda_tensor).parameters)[in_torch.DEVICE_ARGUMENT] == "storage_device"
    assert b"rebuild_cuda_tensor" in pickle.dumps(in_torch.IpcTensor([0] * 15))


@pytest.mark.usefixtures("alone")
def test_deepspeed_has_the_collectives_that_are_timed_and_the_parts_of_autotp():
    deepspeed = load_deepspeed()
    for name in in_deepspeed.COLLECTIVES:
        assert callable(getattr(deepspeed.comm.comm.cdb, name))
    assert deepspeed.utils.groups._clone_world_group() is torch.distributed.group.WORLD
    assert callable(deepspeed.utils.groups._init_tp_mesh_device)
    assert callable(deepspeed.module_inject.auto_tp.AutoTP._replace_module)


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_each_zero_stage_keeps_its_tensors_where_we_look(stage):
    trainer = make("trainer", zero_stage=stage)
    train(trainer)
    weights = trainer.network.weights.values()
    for weight in weights:
        assert (in_deepspeed.shard_of(weight.parameter) is not None) == (stage == 3)
        fragment = in_deepspeed.fragment(trainer.deepspeed, weight.parameter, weight.held_range)
        assert torch.equal(fragment.states["master"], weight.whole().flatten())
    assert trainer.measured_bytes()["gradients"] >= sum(weight.whole().nbytes for weight in weights)
    assert stage < 3 or list(in_deepspeed.working_space(trainer.deepspeed))


@pytest.mark.usefixtures("alone")
def test_zero_init_sends_a_parameter_in_the_one_method_that_we_replace():
    original = load_deepspeed().zero.Init
    assert "broadcast" in inspect.getsource(original._zero_init_param)
    assert "_zero_init_param" in inspect.getsource(original._convert_to_zero_parameters)
    assert issubclass(in_deepspeed.init_without_broadcast(), original)


def test_transformers_says_what_it_ignores_and_what_stays_in_fp32():
    import transformers

    with torch.device("meta"):
        gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
        deepseek = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(num_hidden_layers=1))
    assert any("attn.bias" in pattern for pattern in in_transformers.ignored_on_load(gpt2))
    assert "e_score_correction_bias" in in_transformers.kept_in_fp32(deepseek)


@pytest.mark.usefixtures("alone")
def test_zero_3_takes_a_marked_module_as_one_and_a_group_has_the_worker_groups_deadline():
    module = torch.nn.Linear(1, 1)
    in_deepspeed.gather_as_one(module)
    assert load_deepspeed().utils.z3_leaf_module(module)
    assert in_torch.group_timeout().total_seconds() == 60


def test_peft_names_its_layers_and_switches_them_off_as_we_expect():
    import peft

    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    inputs = torch.ones(1, 4)
    plain = model(inputs)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], init_lora_weights=False), model)
    names = [in_peft.plain_name(name) for name, _ in model.named_parameters()]
    assert names == ["0.weight", "0.lora_A.weight", "0.lora_B.weight"]
    with in_peft.adapters_off(model):
        assert torch.equal(model(inputs), plain)
    assert not torch.equal(model(inputs), plain)
