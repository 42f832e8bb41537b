"""A model's dimensions and parameter count, from its `config.json`. Nothing is downloaded."""

from dataclasses import dataclass, field

from conf.errors import Refusal
from conf.schema import ModelConfig
from stages.model_files.folders import config_at_hand
from stages.model_files.metadata import is_packable

GATED = ("llama", "mistral", "qwen2", "qwen3")  # three matrices in the MLP, and norms without a bias
UNGATED = ("gpt2", "gpt_neox", "bert", "distilbert", "roberta")
ALIASES = {
    "hidden": ("hidden_size", "n_embd", "dim"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "inner": ("intermediate_size", "n_inner", "hidden_dim"),
    "positions": ("max_position_embeddings", "n_positions"),
}


@dataclass(frozen=True)
class Shape:
    family: str
    vocab: int
    hidden: int
    layers: int
    heads: int
    inner: int
    query_width: int
    kv_width: int
    positions: int
    tied: bool
    labels: int
    packable: bool = field(default=True, compare=False)  # else its rows are padded, and its logits made whole

    @property
    def gated(self) -> bool:
        return self.family in GATED

    @property
    def kv_heads(self) -> int:
        return self.kv_width * self.heads // self.query_width

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The linear maps of one layer."""
        mlp = [(self.hidden, self.inner)] * (3 if self.gated else 2)
        if self.family in ("gpt2", "gpt_neox"):
            return [(self.hidden, 3 * self.hidden), (self.hidden, self.hidden), *mlp]
        return [(self.hidden, self.query_width)] * 2 + [(self.hidden, self.kv_width)] * 2 + mlp

    @property
    def layer_parameters(self) -> int:
        vectors = {
            "qwen2": 2 * self.hidden + self.query_width + 2 * self.kv_width,
            "qwen3": 2 * self.hidden + 2 * self.query_width // self.heads,
        }.get(self.family, 2 * self.hidden if self.gated else 9 * self.hidden + self.inner)
        return sum(rows * columns for rows, columns in self.matrices) + vectors

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    def parameters(self, head: str = "lm") -> int:
        learnt_positions = 0 if self.gated or self.family == "gpt_neox" else self.positions * self.hidden
        final_norm = self.hidden * (1 if self.gated else 2)
        body = self.embedding_parameters + learnt_positions + self.layers * self.layer_parameters + final_norm
        if head == "lm":
            return body + (0 if self.tied else self.embedding_parameters)
        pooler = self.hidden * (self.hidden + 1) if "bert" in self.family else 0
        return body + pooler + self.hidden * (self.labels if head == "score" else 1)

    def adapter_parameters(self, rank: int) -> int:
        return self.layers * rank * sum(rows + columns for rows, columns in self.matrices)


def find_shape(model: str | ModelConfig) -> Shape | None:
    """None for a model that is not at hand, or of a family whose layout is not known."""
    settings = ModelConfig(model) if isinstance(model, str) else model
    try:
        config = config_at_hand(settings) if settings.path else None
    except Refusal:  # the checks of a run say what is wrong with it
        return None
    if not config or config.get("model_type") not in GATED + UNGATED:
        return None
    size = {name: next((config[key] for key in keys if config.get(key)), 0) for name, keys in ALIASES.items()}
    if not (size["hidden"] and size["layers"] and size["heads"] and config.get("vocab_size")):
        return None
    head_width = config.get("head_dim") or size["hidden"] // size["heads"]
    return Shape(
        family=config["model_type"],
        vocab=config["vocab_size"],
        hidden=size["hidden"],
        layers=size["layers"],
        heads=size["heads"],
        inner=size["inner"] or 4 * size["hidden"],
        query_width=size["heads"] * head_width,
        kv_width=(config.get("num_key_value_heads") or size["heads"]) * head_width,
        positions=size["positions"],
        tied=config.get("tie_word_embeddings", config["model_type"] == "gpt2"),
        labels=len(config.get("id2label") or "1"),
        packable=is_packable(config),
    )
