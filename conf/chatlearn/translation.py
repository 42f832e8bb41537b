"""A `Translation` holds the settings that a ChatLearn configuration stands for, and the report on them."""

import re
import shutil
import textwrap
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from conf.chatlearn.dialect import Leaf, Section, typed
from conf.secrets import escaped

HEADINGS = {
    "translated": "Translated",
    "replaced": "Replaced",
    "differs": "Not applied, so training differs",
    "unknown": "Unknown, and not applied",
    "unset": "Variables that are not set",
    "idle": "No meaning here",
}
MOST_IDLE_SHOWN = 12
# Keys that change training unless they have one of these values, and what happens in their place.
DIFFERS: dict[str, tuple[tuple[Any, ...], str]] = {
    "ngram_coef": ((0,), "there is no n-gram reward; add it as a reward function"),
    "lm_coef": ((0,), "the reference's log-probability is not added to the reward"),
    "math_coef": ((0,), "add a model with function=math to algorithm.rewards"),
    "reward_bias": ((0,), "no constant is added to the reward"),
    "scale_reward": ((None, False), "rewards are not scaled; advantages are whitened"),
    "normalize_reward": ((False,), "rewards are not normalised"),
    "loss_on_prompts": ((False,), "only responses are trained on"),
    "do_math_eval": ((0,), "evaluation uses the rewards of training"),
    "math_reward_strategy": (("merge",), "the rewards are added, by algorithm.rewards"),
    "stop_token_list": ((), "a response ends at the model's own end tokens"),
    "use_beam_search": ((False,), "responses are sampled"),
    "num_beams": ((1,), "responses are sampled"),
    "n": ((1,), "workflow.samples_per_prompt counts the responses"),
    "num_return_sequences": ((1,), "workflow.samples_per_prompt counts the responses"),
    "repetition_penalty": ((1,), "sampling has no penalties"),
    "presence_penalty": ((0,), "sampling has no penalties"),
    "frequency_penalty": ((0,), "sampling has no penalties"),
    "length_penalty": ((1,), "sampling has no penalties"),
    "no_repeat_ngram_size": ((0,), "sampling has no penalties"),
    "min_length": ((0,), "a response has no least length"),
    "new_token_limit": ((True,), "a response has at most sampling.max_new_tokens"),
    "max_relay_episode": ((0, 1), "an episode trains on its own samples only"),
    "load_iteration": ((), "the weights in the model's folder are loaded"),
    "lora_dropout": ((0,), "dropout is off"),
    "part_module_name": ((), "LoRA adapts every linear layer; lora.targets chooses"),
    "column_only_qkv": ((False,), "LoRA adapts every linear layer; lora.targets chooses"),
    "pip": (([],), "install these on every node"),
    "py_modules": (([],), "Python classes are not carried over"),
}
# Kernels, memory, logging and start-up of Megatron, vLLM and ChatLearn; and what a model's own files say.
IDLE = re.compile(
    r"""(batch_generation|model_config)\..* | (log|no_load|use_checkpoint|save_inference|vllm|param_sync|retro)_?.*
    | .*(_fusion|_per_process|flash_attn|_threads|_workers?|_dir|_data_key)
    | platform | excludes | debug | nsys | finetune | hysteresis | build_path | mini_data | model_type | num_replica
    | add_position_embedding | use_rotary_position_embeddings | untie_embeddings_and_output_weights | normalization
    | group_query_attention | num_query_groups | add_bias_linear | swiglu | sliding_window | init_method_std
    | num_layers | hidden_size | ffn_hidden_size | num_attention_heads | max_position_embeddings
    | make_vocab_size_divisible_by | tokenizer(_type|_model)? | vocab_file | merge_file | eos_token_id
    | apply_query_key_layer_scaling | attention_softmax_in_fp32 | transformer_impl | numerical_stable
    | sequence_parallel | parallel_output | distributed_(backend|timeout_minutes) | exit_on_missing_checkpoint
    | adaptive_parallel_strategy_on_checkpoint | max_tokens_to_oom | inference_batch_times_seqlen_threshold
    | max_num_batched_tokens | max_paddings | block_size | swap_space | prompt_logprobs | enforce_eager
    | save | save_interval | train_iters | data_checkpoint_path | enable_resume_training | max_data_ckpt_nums
    | free_sync_collective_group | concurrent_(comm|setup) | coalesced_buffer_mb | bucket_size_mb_in_memory_manager
    | cpu_schedule_strategy | validate_param_sync | stream_data_loader_type""",
    re.VERBOSE,
)


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)  # nested, as OmegaConf takes them
    notes: dict[str, dict[str, list[str]]] = field(default_factory=lambda: {heading: {} for heading in HEADINGS})

    def put(self, key: str, value: Any, reported: bool = True) -> None:
        """Set a value from a file or a variable, which is text whatever it looks like. None sets nothing."""
        if value is None:
            return
        self.set(key, literal(value))
        if reported:
            model = re.fullmatch(r"models\.(\w+)\.(.+)", key)
            self.note("translated", f"{model[2] if model else key}={value}", model[1] if model else None)

    def set(self, key: str, value: Any) -> None:
        *parents, name = key.split(".")
        reduce(lambda tree, parent: tree.setdefault(parent, {}), parents, self.settings)[name] = value

    def note(self, heading: str, text: str, model: str | None = None) -> None:
        models = self.notes[heading].setdefault(text, [])
        if model and model not in models:
            models.append(model)

    def account_for(self, section: Section, model: str | None = None, trains: bool = True) -> None:
        for key, leaf in section.rest().items():
            if leaf.value is not None:
                heading, text = classify(key, leaf, trains)
                self.note(heading, text, None if heading == "idle" else model)
        for key, leaf in section.leaves.items():
            if leaf.unset and (key not in section.rest() or classify(key, leaf, trains)[0] != "idle"):
                self.note("unset", leaf.unset)

    def report(self, title: str, model_count: int) -> str:
        lines, width = [title], max(shutil.get_terminal_size((120, 0)).columns, 60)
        wrapper = textwrap.TextWrapper(width, " " * 4, " " * 6, break_long_words=False, break_on_hyphens=False)
        for heading, notes in self.notes.items():
            by_models: dict[str, list[str]] = {}
            for text, models in notes.items():
                names = "all models" if len(models) == model_count > 1 else ", ".join(models)
                by_models.setdefault(names, []).append(text)
            if heading == "idle" and len(notes) > MOST_IDLE_SHOWN:
                by_models[""][MOST_IDLE_SHOWN:] = [f"and {len(notes) - MOST_IDLE_SHOWN} more of their kind"]
            if notes:
                lines.append(f"  {HEADINGS[heading]}")
            for names, texts in by_models.items():
                for text in texts if heading in ("replaced", "differs") else [", ".join(texts)]:
                    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
                    lines += wrapper.wrap(f"{names}: {shown}" if names else shown)
        return "\n".join(lines)


def literal(value: Any) -> Any:
    if isinstance(value, list):
        return [literal(item) for item in value]
    return escaped(value) if isinstance(value, str) else value


def classify(key: str, leaf: Leaf, trains: bool) -> tuple[str, str]:
    """Return the report's heading and entry for a key that is not translated."""
    name, value = key.rpartition(".")[2], typed(leaf.value) if isinstance(leaf.value, str) else leaf.value
    shown = f"{key}={str(leaf.value)[:40]}"
    if name in DIFFERS:
        neutral, instead = DIFFERS[name]
        return ("idle", key) if value in neutral else ("differs", f"{shown}: {instead}")
    if re.search("dropout(_prob)?$", name) and not name.startswith("retro"):
        return ("differs", f"{shown}: dropout is off") if value and trains else ("idle", key)
    return ("idle", key) if IDLE.fullmatch(key) or IDLE.fullmatch(name) else ("unknown", shown)
