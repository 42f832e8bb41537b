"""These settings say what a run does when its learning goes wrong."""

from dataclasses import dataclass

from conf.schema.setting import ConfigSection, changeable

SIGNS = (
    *("kl_runaway", "entropy_collapse", "entropy_explosion", "repetition", "responses_alike", "length_limit"),
    *("length_collapse", "tied_groups", "sampler_drift", "critic_useless", "reward_falls", "held_out_falls"),
    *("reward_part_takes_over", "tool_errors", "malformed_calls", "loss_diverges"),
)


@dataclass
class HealthConfig(ConfigSection):
    on_collapse: str = changeable(
        "notify",
        "After a collapse: go on, `stop`, or `rollback` to before its onset and go on with lower learning rates.",
        choices=("notify", "stop", "rollback"),
    )
    max_rollbacks: int = changeable(3, "The most rollbacks of a run. A collapse after those stops it.", at_least=1)
    lr_factor: float = changeable(0.25, "A rollback multiplies each learning rate by this.", above=0, at_most=0.9)
    ignore: list[str] = changeable([], "The signs that are normal for your task, and are not reported.")

    @property
    def possible_rollbacks(self) -> int:
        return self.max_rollbacks if self.on_collapse == "rollback" else 0
