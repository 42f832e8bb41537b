"""These settings say how a trainer's weights are updated."""

from dataclasses import dataclass

from conf.schema.setting import ConfigSection, changeable, setting


@dataclass
class OptimizerConfig(ConfigSection):
    lr: float = setting(1e-6, "AdamW's peak learning rate.", at_least=0)
    betas: list[float] = setting([0.9, 0.999], "AdamW's two decay rates.")
    eps: float = setting(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = setting(0.0, "Decoupled weight decay.", at_least=0)
    clip_grad: float = setting(1.0, "The largest gradient norm. 0 is no limit.", at_least=0)
    schedule: str = setting("constant", "The rate after warm-up.", choices=("constant", "linear", "cosine"))
    warmup_steps: int = setting(0, "Optimizer steps of linear warm-up.", at_least=0)
    decay_steps: int | None = setting(None, "The step where decay ends. Default: the run's last.", at_least=1)
    min_lr: float = setting(0.0, "The rate where decay ends.", at_least=0)
    offload: bool = changeable(False, "Keep the state in host memory and step there (ZeRO 1 to 3).")


@dataclass
class LoraConfig(ConfigSection):
    rank: int = setting(0, "The adapters' rank. 0 trains all weights.", at_least=0)
    alpha: float | None = setting(None, "The adapters' scale times their rank. Default: twice the rank.", above=0)
    targets: list[str] = setting([], "The modules to adapt. Default: linear layers, but no head or routed expert.")
    export: str = changeable("merged", "What `export/` holds.", choices=("merged", "adapter"))
    sync: str = changeable(
        "auto",
        "`auto`: a receiver uses the adapters themselves where it can. `merged`: it holds merged weights of its own.",
        choices=("auto", "merged"),
    )
