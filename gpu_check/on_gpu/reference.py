"""The right answers: transformers' own model, trained by torch's AdamW in fp32 on the CPU, one row at a time."""

from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

from gpu_check.on_gpu.models import OPTIMIZER
from gpu_check.on_gpu.work import TEMPERATURE, summed_loss
from stages.batch import Batch


class Reference:
    def __init__(self, path: Path, adapter: Path | None = None) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            path, dtype=torch.float32, attn_implementation="eager"
        )
        if adapter:
            import peft

            self.model = peft.PeftModel.from_pretrained(
                self.model, adapter, is_trainable=True, torch_device="cpu"
            ).get_base_model()
        self._trained = {
            name.replace(".default.", "."): parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }
        self._adamw = torch.optim.AdamW(self._trained.values(), OPTIMIZER["lr"], eps=OPTIMIZER["eps"], weight_decay=0)

    def logprobs(self, batch: Batch) -> np.ndarray:
        with torch.no_grad():
            return self._outputs(batch)[0].numpy()

    def train(self, batch: Batch) -> None:
        self._adamw.zero_grad()
        (summed_loss(batch, *self._outputs(batch)) / len(batch["response_ids"].values)).backward()
        self.grad_norm = float(torch.nn.utils.clip_grad_norm_(self._trained.values(), OPTIMIZER["clip_grad"]))
        self._adamw.step()

    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self._trained.items()}

    def mean_gradients(self) -> dict[str, Tensor]:
        """Return AdamW's first moments."""
        return {name: self._adamw.state[parameter]["exp_avg"] for name, parameter in self._trained.items()}

    def _outputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the log-probability and the entropy of each response token."""
        logprobs, entropies = [], []
        for prompt, response in zip(batch["prompt_ids"], batch["response_ids"], strict=True):
            ids = torch.tensor(np.concatenate([prompt, response]), dtype=torch.long)
            logits = self.model(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
            distributions = torch.distributions.Categorical(logits=logits / TEMPERATURE)
            logprobs.append(distributions.log_prob(ids[len(prompt) :]))
            entropies.append(distributions.entropy())
        return torch.cat(logprobs), torch.cat(entropies)
