"""The engines on one GPU: a Llama of 1.2 billion random weights in bf16. It needs only stages/ and conf/.

python -m benchmarks.gpu            on a GPU; exits 1 if a target is missed
python -m benchmarks.gpu --tiny     the same steps with a toy model on a CPU, where the figures mean nothing
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers

from conf.schema import Config, ModelConfig, RuntimeConfig, SamplingConfig
from stages.batch import Batch, Ragged
from stages.distributed.process_group import join_process_group, open_store
from stages.engines.base import Kind, Meter, ModelSpec, Outputs, RankContext
from stages.engines.create import create_engine
from stages.model_files.folders import model_folder

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
H100_BF16_TFLOPS = 989.0


class Bench:
    def __init__(self, folder: Path, tiny: bool) -> None:
        self.device: Literal["cpu", "cuda"] = "cpu" if tiny else "cuda"
        # Rows, prompt tokens and response tokens. Every prompt is distinct, so nothing is saved by sharing.
        self.update_shape, self.decode_shape = ((4, 8, 8),) * 2 if tiny else ((128, 512, 512), (64, 128, 256))
        self.path = str(model_folder("random:llama") if tiny else folder / "model")
        if not tiny:
            config = transformers.LlamaConfig(**LLAMA_1B)
            with torch.device("cuda"):
                transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(self.path)
        runtime = RuntimeConfig(
            offload_to="host", train_micro_batch_size=16, max_tokens_per_pass=16384, generation_batch_size=64
        )
        self.rank_context = RankContext(Config(runtime=runtime), folder, self.device)
        join_process_group("127.0.0.1", open_store("127.0.0.1"), 0, 1, self.device, 600)
        self.trainer = self._engine("trainer")

    def update_tflops(self) -> float:
        rows, prompt, response = self.update_shape
        batch = Batch({"prompt_ids": _tokens(rows, prompt), "response_ids": _tokens(rows, response)})

        def loss(_: Batch, outputs: Outputs) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
            assert outputs.logprobs is not None
            return -outputs.logprobs.sum() / (rows * response), {}

        def step() -> None:
            self.trainer.meter = Meter()
            self.trainer.step(batch, loss)

        seconds = self._seconds(step)
        return float(self.trainer.meter.flops) / seconds / 1e12

    def decoding_seconds(self) -> tuple[float, float]:
        """Ours, and those of transformers' `generate`."""
        rows, prompt, response = self.decode_shape
        prompts, sampler = _tokens(rows, prompt), self._engine("sampler")
        sampling = SamplingConfig(max_new_tokens=response, ignore_eos=True)
        ours = self._seconds(lambda: sampler.generate(prompts, np.arange(rows), sampling))
        model = transformers.AutoModelForCausalLM.from_pretrained(self.path, dtype=torch.bfloat16).to(self.device)
        ids = torch.tensor(prompts.tolist(), device=self.device)
        settings = {"max_new_tokens": response, "min_new_tokens": response, "do_sample": True, "top_k": 0}
        return ours, self._seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **settings))

    def offload_seconds(self) -> tuple[float, float]:
        """Of the optimizer's way out and back, and of two bare copies of as many bytes through pinned memory."""

        def round_trip() -> None:
            self.trainer.buffers["optimizer"].changed = True  # as after a step
            self.trainer.offload(["optimizer"])
            self.trainer.onload(["optimizer"])

        ours, size = self._seconds(round_trip), self.trainer.measured_bytes()["optimizer"]
        host = torch.empty(size, dtype=torch.uint8, pin_memory=self.device == "cuda")
        device = torch.empty_like(host, device=self.device)
        return ours, self._seconds(lambda: device.copy_(host.copy_(device, non_blocking=True), non_blocking=True))

    def _engine(self, kind: Kind) -> Any:
        return create_engine(ModelSpec(kind, ModelConfig(path=self.path), kind, dtype="bf16"), self.rank_context)

    def _seconds(self, work: Callable[[], object]) -> float:
        """The median of three runs, after one to warm up."""
        times = []
        for _ in range(4):
            start = time.perf_counter()
            work()
            if self.device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])


def _tokens(rows: int, length: int) -> Ragged:
    return Ragged.from_rows(np.random.default_rng(length).integers(4, 260, (rows, length)), np.int32)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a toy model on a CPU")
    parser.add_argument("--peak-tflops", type=float, default=H100_BF16_TFLOPS, help="dense bf16; default: an H100 SXM")
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU here. --tiny runs the same steps on a CPU.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), args.tiny)
        tflops = bench.update_tflops()
        decoding, generate = bench.decoding_seconds()
        offload, copy = bench.offload_seconds()
    figures = [
        ("update: FLOP utilisation", tflops / args.peak_tflops, 0.4, f"{tflops:.3g} TFLOP/s"),
        ("decoding: speed against generate", generate / decoding, 3.0, f"{decoding:.3g} s against {generate:.3g}"),
        ("offload: speed against a pinned copy", copy / offload, 0.8, f"{offload:.3g} s against {copy:.3g}"),
    ]
    print("A toy model on a CPU" if args.tiny else torch.cuda.get_device_name())
    for name, value, target, detail in figures:
        print(f"{name:38}{value:6.2f}   target {target:.2f}   {detail}")
    missed = any(value < target for _, value, target, _ in figures)
    return 1 if missed and not args.tiny else 0


if __name__ == "__main__":
    sys.exit(main())
