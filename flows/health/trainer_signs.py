"""These signs show in the trainers: their agreement with the sampler, the critic, and a supervised loss."""

from collections.abc import Iterator

import numpy as np

from flows.health.history import History, Row
from flows.health.reading import Reading

FRESH_GAP = 0.05  # nats a token, which bf16 stays under
STALE_GAP = 0.3  # a sound run that is one episode ahead has up to about 0.2
CRITIC_EPISODES = 8  # that a new critic gets to learn in


def sampler_drift(history: History) -> Iterator[Reading]:
    gaps = (
        (
            _fresh_gap,
            FRESH_GAP,
            "with the same weights",
            "Give both one dtype, and for a mixture of experts try algorithm.replay_routing=true.",
        ),
        (
            _stale_gap,
            STALE_GAP,
            "since the samples are stale",
            f"Try a lower runtime.max_staleness or sync_frequency, or {history.lower_rate()}.",
        ),
    )
    for metric, limit, cause, advice in gaps:
        episodes, gap = history.curve(metric)
        if len(episodes):
            evidence = f"The sampler's log-probabilities are {gap[-1]:.2g} from the trainer's, {cause}."
            yield Reading("sampler_drift", episodes, gap / limit, evidence, advice, lag=0)


def _fresh_gap(row: Row) -> float | None:
    return row.get("fresh_logprob_gap" if row.get("staleness") else "logprob_gap")


def _stale_gap(row: Row) -> float | None:
    return row.get("logprob_gap") if row.get("staleness") else None


def critic_useless(history: History) -> Iterator[Reading]:
    episodes, explained = history.curve("value_explained_variance", "reward")
    episodes, explained = episodes[CRITIC_EPISODES:], explained[CRITIC_EPISODES:]
    if not len(episodes):
        return
    yield Reading(
        "critic_useless",
        episodes,
        (0.25 - explained) / 0.2,
        f"The critic explains {explained[-5:].mean():.0%} of the variance of the returns.",
        "Try another optimizer.lr for the critic, algorithm.value_clip=null or algorithm.critic_warmup_episodes, or "
        "GRPO, which needs no critic.",
        patience=5,
        lag=0,
    )


def supervised_losses(history: History) -> Iterator[Reading]:
    """A policy gradient's loss says nothing, so these signs read only the losses that have a right answer."""
    names = ["reverse_kl"] if history.config.workflow.data == "prompts" else ["policy_loss", "reward_loss"]
    for name in names:
        episodes, loss = history.curve(name, "loss")
        if len(episodes):
            rise = (loss - loss[0]) / max(loss[0], 0.5)
            evidence = f"{name} has risen from {loss[0]:.3g} to {loss[-1]:.3g}."
            advice = f"Try {history.lower_rate()}."
            patience = history.episodes_for_a_sign(3)
            yield Reading("loss_diverges", episodes, rise, evidence, advice, is_severe=rise >= 2, patience=patience)
    for phase in history.held_out_phases():
        episodes, loss = history.curve(f"{phase}_loss", "loss")
        if len(episodes):
            lowest = np.minimum.accumulate(loss)
            yield Reading(
                "held_out_falls",
                episodes,
                (loss - lowest) / np.maximum(0.2 * lowest, 0.05),
                f"{phase}_loss has risen from {lowest[-1]:.3g} to {loss[-1]:.3g}.",
                f"The model may be overfitting. Try runtime.export_best=true, or {history.lower_rate()}.",
                is_severe=loss > loss[0] * (1 if episodes[0] == 0 else 2),  # worse than untrained, or else doubled
                patience=1,
                lag=0,
                phase=phase,
            )
