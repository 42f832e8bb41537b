"""This module translates what holds for the whole run. ChatLearn repeats much of it in every model's file."""

from typing import Any

from conf.chatlearn.dialect import Section, typed
from conf.chatlearn.models import ImportedModel, positive
from conf.chatlearn.translation import Translation
from conf.errors import Refusal, suggest
from conf.keys import look_up
from conf.schema.algorithm import SamplingConfig

RUNTIME: dict[str, type] = {
    "exp_name": str,
    "output_dir": str,
    "num_episode": int,
    "num_training_epoch": int,
    "train_micro_batch_size": int,
    "generation_batch_size": int,
    "save_episode_interval": int,
    "eval_episode_interval": int,
}
OFF_BELOW_ONE = ("generation_batch_size", "save_episode_interval")
# In other workflows ChatLearn never looks at these, so a file may hold 0 or -1 for them.
READ_ONLY_BY = {"algorithm.value_clip": ("ppo",), "algorithm.dpo_beta": ("dpo", "online_dpo")}
DEFAULTS = {"num_episode": 5000, "sample_per_episode": 1000, "eval_episode_interval": 0}  # ChatLearn's
# A setting, the role whose file ChatLearn reads it from, its type, and its spellings.
SHARED: list[tuple[str, str, type, tuple[str, ...]]] = [
    ("runtime.seed", "policy", int, ("seed",)),
    ("data.shuffle", "policy", bool, ("init_shuffle_prompts",)),
    ("data.chosen_key", "reference", str, ("chosen_key",)),
    ("data.rejected_key", "reference", str, ("rejected_key",)),
    ("algorithm.kl_coef", "reward", float, ("init_kl_coef", "kl_coef")),
    ("algorithm.score_clip", "reward", float, ("cliprange_reward",)),
    ("algorithm.gamma", "ppo_policy", float, ("gamma",)),
    ("algorithm.gae_lambda", "ppo_policy", float, ("lam",)),
    ("algorithm.clip_ratio", "ppo_policy", float, ("cliprange", "neg_clip_ratio")),
    ("algorithm.clip_ratio_high", "ppo_policy", float, ("pos_clip_ratio",)),
    ("algorithm.entropy_coef", "ppo_policy", float, ("entropy_coef",)),
    ("algorithm.value_clip", "ppo_value", float, ("cliprange_value",)),
    ("algorithm.dpo_beta", "ppo_policy", float, ("dpo_weight", "beta")),
    ("algorithm.label_smoothing", "ppo_policy", float, ("label_smoothing",)),
]


class RunTranslator:
    def __init__(self, models: list[ImportedModel], runtime: Section, layer: Translation) -> None:
        self.models, self.runtime, self.layer = models, runtime, layer

    def agreed(self, role: str, kind: type, *keys: str) -> Any:
        """Return the value in the file of the model with this role, or else in another model's."""
        sections = [model.keys for model in sorted(self.models, key=lambda model: model.role != role)]
        found = [(section.name, section.take(kind, *keys)) for section in (*sections, self.runtime)]
        given = [(name, value) for name, value in found if value is not None]
        for name, value in given[1:]:
            if value != given[0][1]:
                text = f"{keys[0]}={value} by {given[0][1]}, as in {given[0][0]}; a run has one value"
                self.layer.note("replaced", text, name.removeprefix("models."))
        return given[0][1] if given else None

    def translate(self, workflow: str, below: dict[str, Any]) -> None:
        """Translate the run's keys. `below` is what the workflow's and the experiment's files say."""
        for name, kind in RUNTIME.items():
            value = self.runtime.take(kind, name)
            value = max(value, 0) if name == "eval_episode_interval" and value else value
            self.layer.put(f"runtime.{name}", positive(value) if name in OFF_BELOW_ONE else value, reported=False)
        self.layer.put("runtime.eval_at_start", self.runtime.take(bool, "enable_eval_before_training"))
        for setting, role, kind, keys in SHARED:
            value = self.agreed(role, kind, *keys)
            is_read = workflow in READ_ONLY_BY.get(setting, (workflow,))
            self.layer.put(setting, value if is_read else positive(value))
        self._colocation()
        self._sizes(workflow, below)
        self._data()
        self._sampling(below)
        self._losses(workflow)
        for name, value in DEFAULTS.items():
            if name not in below["runtime"] and look_up(self.layer.settings, f"runtime.{name}") is None:
                self.layer.put(f"runtime.{name}", value)

    def _colocation(self) -> None:
        groups = [
            [name.strip() for name in (group if isinstance(group, list) else str(group).split(",")) if name.strip()]
            for group in self.runtime.take(list, "colocation") or []
        ]
        known = [model.name for model in self.models]
        for name in (name for group in groups for name in group if name not in known):
            place = self.runtime.leaves["colocation"].place
            raise Refusal(f"{place}: runtime.colocation names the model {name!r}. {suggest(name, known)}")
        if variable := self.runtime.unset("colocation"):
            raise Refusal(f"runtime.colocation needs the variable '{variable}', which is not set. Export it.")
        if len(groups) > 1 and all(len(group) == 1 for group in groups):
            self.layer.note("replaced", "runtime.colocation by none, as each group has one model; a group is `a,b,c`")
        self.layer.put("runtime.colocation", groups, reported=False)

    def _sizes(self, workflow: str, below: dict[str, Any]) -> None:
        """Round the batch sizes, since ChatLearn allows sizes that do not divide one another."""
        layer, group = self.layer, positive(self.agreed("policy", int, "num_inference_per_prompt"))
        usual = below["workflow"].get("samples_per_prompt", 1)
        if group == 1 and usual > 1:
            layer.note("replaced", f"num_inference_per_prompt=1 by {usual}, as {workflow} compares responses")
        elif below["workflow"].get("data", "prompts") == "prompts":
            layer.put("workflow.samples_per_prompt", group)
        group = look_up(layer.settings, "workflow.samples_per_prompt") or usual
        if (compared := self.agreed("ppo_policy", int, "train_to_compare_num_responses") or 1) > 2:
            layer.note("differs", f"train_to_compare_num_responses={compared}: the best and the worst are compared")
        samples, step = (self.runtime.take(int, name) for name in ("sample_per_episode", "train_global_batch_size"))
        if samples is None:
            samples = below["runtime"].get("sample_per_episode", DEFAULTS["sample_per_episode"])
        if samples > 0 and samples % group:
            whole = -(-samples // group) * group
            layer.note("replaced", f"sample_per_episode={samples} by {whole}, which holds whole groups of {group}")
            samples = whole
        unit = group if workflow == "online_dpo" else 1  # a step must not split a pair
        if step and step > 0 and samples > 0 and (samples % step or step % unit):
            sizes = range(min(step, samples, 10**6) // unit * unit, 0, -unit)
            divisor = next((size for size in sizes if samples % size == 0), unit)
            layer.note("replaced", f"train_global_batch_size={step} by {divisor}, which divides {samples} samples")
            step = divisor
        layer.put("runtime.sample_per_episode", samples, reported=False)
        layer.put("runtime.train_global_batch_size", step, reported=False)

    def _data(self) -> None:
        layer, runtime = self.layer, self.runtime
        pairs = self.agreed("reference", list, "reward_data")
        shares = self.agreed("reference", list, "reward_data_probs")
        paths, ratio = runtime.take(list, "data_path"), runtime.take(list, "data_ratio")
        if paths and pairs and paths != pairs:
            layer.note("differs", f"reward_data={pairs[0]}: runtime.data_path is read")
        for name, given in (("data_path", paths or pairs), ("eval_data_path", runtime.take(list, "eval_data_path"))):
            layer.put(f"runtime.{name}", given[0] if given and len(given) == 1 else given or None, reported=False)
        if len(_split(paths or pairs)) > 1 and (mix := _split(ratio if paths else shares)):
            layer.put("data.mix", [typed(share) for share in mix])
        limits = [runtime.take(int, "training_data_num_limit"), self.agreed("reference", int, "max_samples")]
        layer.put("data.limit", min(filter(None, map(positive, limits)), default=None))
        layer.put("data.eval_limit", positive(runtime.take(int, "eval_data_num_limit")))
        query = runtime.take(str, "query_key")  # the usual value is left to the layouts: such files often say `prompt`
        layer.put("data.prompt_key", self.agreed("policy", str, "prompt_key") or (None if query == "query" else query))
        chat = self.agreed("policy", bool, "apply_chat_template")
        template = self.agreed("policy", str, "input_template")
        layer.put("data.as_chat", chat)
        layer.put("data.prompt_template", template.replace("{}", "{prompt}") if template and not chat else None)

    def _sampling(self, below: dict[str, Any]) -> None:
        def sampled(kind: type, key: str) -> Any:
            return self.agreed("policy", kind, key, f"generate_config.{key}")

        layer, top_k, top_p = self.layer, sampled(int, "top_k"), sampled(float, "top_p")
        temperature, stops = sampled(float, "temperature"), sampled(bool, "use_eod_token_for_early_termination")
        layer.put("sampling.temperature", 0.0 if sampled(bool, "do_sample") is False else temperature)
        layer.put("sampling.top_k", top_k and max(top_k, 0))
        layer.put("sampling.top_p", 1.0 if top_p == 0 else top_p)
        layer.put("sampling.ignore_eos", sampled(bool, "ignore_eos") or (True if stops is False else None))
        held_k, held_p = sampled(int, "eval_top_k"), sampled(float, "eval_top_p")
        held = sampled(float, "eval_temperature")
        layer.put("sampling.eval_temperature", 0.0 if held_k == 1 else held)
        if held_k != 1 and (held_k not in (None, top_k) or held_p not in (None, top_p)):
            layer.note("differs", "eval_top_k, eval_top_p: evaluation samples with the top_k and top_p of training")

        new, whole = sampled(int, "max_new_tokens"), self.agreed("policy", int, "seq_length", "max_len")
        prompt = self.agreed("policy", int, "prompt_max_len", "max_prompt_tokens_length")
        longest = new or below.get("sampling", {}).get("max_new_tokens") or SamplingConfig().max_new_tokens
        if whole and whole <= longest:
            new = max(whole // 2, 1)
            layer.note("replaced", f"max_new_tokens={longest} by {new}, to leave a prompt room in seq_length={whole}")
        layer.put("sampling.max_new_tokens", new)
        if limit := min(filter(None, [prompt, whole and whole - (new or longest)]), default=None):
            layer.put("data.max_prompt_tokens", limit)
            layer.put("data.overlong", "truncate")

    def _losses(self, workflow: str) -> None:
        layer = self.layer
        target, horizon = self.agreed("ppo_policy", float, "target"), self.agreed("ppo_policy", int, "horizon")
        if self.agreed("reward", bool, "fix_kl_coef") is False:
            layer.put("algorithm.kl_target", target)
            layer.put("algorithm.kl_horizon", horizon)
        if self.agreed("ppo_policy", bool, "use_ipo", "ipo"):
            layer.put("algorithm.dpo_loss", "ipo")
        if self.agreed("ppo_value", bool, "clipped_value_only") and workflow == "ppo":
            layer.note("differs", "clipped_value_only: the value loss is the larger of the clipped and the plain one")
        if workflow == "ppo" and look_up(layer.settings, "algorithm.kl_coef"):
            layer.note("differs", "the KL is summed over a response, where ChatLearn's Megatron example averages it")
        if workflow in ("ppo", "grpo", "rloo", "reinforce_pp") and all(one.role != "reference" for one in self.models):
            layer.set("algorithm.kl_coef", 0.0)
            layer.note("replaced", "the KL's weight by 0, as there is no reference")
        weights = {}
        for model in self.models:
            weight = model.keys.take(float, "raw_reward_coeff")
            if model.role == "reward":
                weights[model.name] = 1.0 if weight is None or model.on_cpu else weight
        if workflow != "reward_model" and list(weights.values()) not in ([], [1.0]):
            layer.put("algorithm.rewards", weights)


def _split(items: list[Any] | None) -> list[str]:
    return [part for item in items or [] for part in str(item).split(",")]
