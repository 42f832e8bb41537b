"""A `StandIn` is lm-eval's `HFLM` without a model, so it tokenizes, truncates and cuts texts just as that does."""

import math
from collections.abc import Collection
from datetime import datetime
from typing import Any

import numpy as np
import torch
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import configure_pad_token, resolve_max_length
from transformers import AutoConfig, GenerationConfig

from conf.errors import Refusal
from conf.schema import SamplingConfig
from stages.batch import Batch, Ragged
from stages.chat.loading import load_chat
from stages.chat.stop_strings import LONGEST_STRING, MOST_STRINGS
from stages.data.benchmarks.benchmark import Exam

HONOURED = ("do_sample", "temperature", "top_p", "top_k")
DEFAULT_TOP_K = 50  # of transformers' `generate`
# No sampler of Rota's has these arguments of transformers. With these values they do nothing.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("repetition_penalty", "num_beams", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "min_p", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}


class StandIn(HFLM):
    """A `StandIn` notes each request, and replies with the next row of `answers`, or without any with a blank."""

    def __init__(self, exam: Exam) -> None:
        LM.__init__(self)
        folder = str(exam.model.path)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=exam.model.trust_remote_code)
        self.tokenizer = configure_pad_token(load_chat(exam.model, exam.template).tokenizer, model_config=config)
        if exam.settings.apply_chat_template and not self.tokenizer.chat_template:
            raise Refusal("lm_eval.apply_chat_template needs a chat template, and the model has none.")
        positions = resolve_max_length(config, self.tokenizer, default=self._DEFAULT_MAX_LENGTH)
        self._max_length = exam.settings.max_length or positions
        # Rota's engines give each token a place in a table of positions, and lm-eval gives the last one none.
        self._most_tokens = math.inf if getattr(config.get_text_config(), "rope_parameters", None) else positions
        try:
            self._of_the_model = GenerationConfig.from_pretrained(folder).to_diff_dict()
        except OSError:
            self._of_the_model = {}
        # A template that shows the date would otherwise ask other questions after midnight.
        now = datetime.fromisoformat(exam.template.time) if exam.template.time else datetime.now()
        self.chat_template_args = {"strftime_now": now.strftime, **exam.template.args}
        self.backend, self._device, self.batch_size_per_gpu, self.truncation = "causal", "cpu", 1, False
        self.add_bos_token = self.custom_prefix_token_id = self.enable_thinking = None
        end = exam.settings.think_end_token
        self.think_end_token = int(end) if end and end.isdigit() else end
        self.reads_greedy: Collection[str] = ()  # the tasks whose metrics may depend on `is_greedy`
        self.begin(None)

    def begin(self, answers: Batch | None) -> None:
        self._answers = answers
        self._asked: list[dict[str, Any]] = []
        self._greedy_asked: set[tuple[str, str]] = set()

    def requests(self) -> Batch:
        """Return the requests since `begin`, in their order."""
        columns: dict[str, Any] = {name: [one[name] for one in self._asked] for name in self._asked[0]}
        columns |= {name: Ragged.from_rows(columns[name], np.int32) for name in ("prompt_ids", "response_ids")}
        return Batch(columns | dict.fromkeys(("sample_id", "group_id"), np.arange(len(self._asked))))

    def get_model_info(self) -> dict[str, Any]:
        return {}

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        self._greedy_asked = {request.args for request in requests if request.task_name in self.reads_greedy}
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        replies = []
        for texts, context, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                raise Refusal(f"A continuation has {len(continuation)} tokens, and must have 1 to {self.max_length}.")
            room = self.max_length + 1 - len(continuation)  # the last token is predicted, and takes no position
            row = self._note(context[-room:], continuation, None, texts in self._greedy_asked)
            answers = self._answers
            replies.append(
                (float(answers["loglikelihood"][row]), bool(answers["is_greedy"][row])) if answers else (-1.0, False)
            )
        return replies

    def _model_generate(self, context: torch.Tensor, max_length: int, stop: list[str], **arguments: Any) -> Any:
        del arguments["attention_mask"]  # a batch of one has no padding
        sampling = self._sampling(arguments, max_length - context.shape[1], stop)
        row = self._note(context[0].tolist(), [], sampling, False)
        generated = self._answers["generated_ids"][row].tolist() if self._answers else []
        return torch.tensor([[*context[0].tolist(), *generated]])

    def _note(self, prompt: list[int], response: list[int], sampling: SamplingConfig | None, greedy: bool) -> int:
        if len(prompt) + (sampling.max_new_tokens if sampling else len(response)) > self._most_tokens:
            raise Refusal(
                f"A request overruns the model's {self._most_tokens} positions. "
                f"Set lm_eval.max_length={self._most_tokens - 1}."
            )
        ids = {"prompt_ids": prompt, "response_ids": response}
        texts = {"prompt": self.tokenizer.decode(prompt), "response": self.tokenizer.decode(response)}
        self._asked.append(ids | texts | {"sampling": sampling, "asks_greedy": greedy})
        return len(self._asked) - 1

    def _sampling(self, arguments: dict[str, Any], new_tokens: int, stop: list[str]) -> SamplingConfig:
        """Return how transformers would sample, which takes from the model's files what `arguments` leave open."""
        given = {name: value for name, value in self._of_the_model.items() if name in (*NEUTRAL, *HONOURED)} | arguments
        for name, value in given.items():
            if name not in HONOURED and value not in (None, NEUTRAL.get(name)):
                origin = "The task" if name in arguments else "The model's generation_config.json"
                off = "null" if NEUTRAL.get(name) is None else NEUTRAL[name]
                raise Refusal(
                    f"{origin} generates with {name}={value!r}, which Rota's samplers lack. "
                    f"To evaluate without it: +lm_eval.gen_kwargs.{name}={off}"
                )
        if new_tokens < 1:
            raise Refusal("The task's max_length leaves no room after a prompt. Give it max_gen_toks instead.")
        strings = [string.replace("\\n", "\\\\n") for string in stop if string]  # as `sampling.stop` escapes them
        if len(strings) > MOST_STRINGS or max(map(len, strings), default=0) > LONGEST_STRING:
            raise Refusal(f"The task's `until` may have {MOST_STRINGS - 1} strings of {LONGEST_STRING} characters.")
        sampling = SamplingConfig(max_new_tokens=new_tokens, stop=strings, temperature=0.0)
        if given["do_sample"]:
            sampling.temperature = float(arguments.get("temperature", 0.0))
            sampling.top_p, sampling.top_k = given.get("top_p") or 1.0, given.get("top_k", DEFAULT_TOP_K) or 0
        return sampling
