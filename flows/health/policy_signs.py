"""These signs show in how the policy samples: its KL, its entropy, its text and its tool calls."""

from collections.abc import Iterator

import numpy as np

from flows.health.history import History, Row
from flows.health.reading import Reading, lag_of_samples


def kl_runaway(history: History) -> Iterator[Reading]:
    """A KL must be large both a token and a response, since a short answer may rightly be far from the reference."""
    episodes, per_token = history.curve(_kl_per_token)
    if not len(episodes):
        return
    kl = np.array([history.rows[episode - 1]["kl"] for episode in episodes])
    algorithm = history.config.algorithm
    strain = np.minimum(per_token / 0.5, kl / max(20, 2 * (algorithm.kl_target or 0)))
    yield Reading(
        "kl_runaway",
        episodes,
        strain,
        f"The KL to the reference is {kl[-1]:.3g} nats a response, or {per_token[-1]:.2g} a token.",
        f"Try {history.lower_rate()}, or algorithm.kl_coef={4 * algorithm.kl_coef:g}.",
        is_severe=(per_token >= 1.5) & (strain >= 1.5),
        lag=lag_of_samples(history),
    )


def _kl_per_token(row: Row) -> float | None:
    return row["kl"] / row["response_length"] if row.get("kl") is not None and row.get("response_length") else None


def entropy(history: History) -> Iterator[Reading]:
    episodes, values = history.curve(_entropy, "sampling")
    if not len(episodes):
        return
    start, lag = values[0], lag_of_samples(history)
    change = f"from {start:.2f} to {values[-1]:.2f} nats a token"
    yield Reading(
        "entropy_collapse",
        episodes,
        np.log((start + 0.05) / (values + 0.05)) / np.log(5),  # near 0, a ratio would show only noise
        f"The entropy has fallen {change}, so the policy has all but stopped exploring.",
        f"Try {history.lower_rate()}, or a higher algorithm.kl_coef or algorithm.entropy_coef.",
        lag=lag,
    )
    rise = (values - start) / max(1, start / 2)
    has_a_bonus = history.config.algorithm.entropy_coef > 0
    yield Reading(
        "entropy_explosion",
        episodes,
        rise,
        f"The entropy has risen {change}, so the policy is turning to noise.",
        f"Try {'a lower algorithm.entropy_coef, or ' if has_a_bonus else ''}{history.lower_rate()}.",
        is_severe=rise >= 2,
        lag=lag,
    )


def _entropy(row: Row) -> float | None:
    """Return the entropy, unless an earlier release, which had no `repetitive_fraction`, measured it otherwise."""
    return row.get("entropy") if "repetitive_fraction" in row else None


def repetition(history: History) -> Iterator[Reading]:
    episodes, share = history.curve("repetitive_fraction")
    if not len(episodes):
        return
    yield Reading(
        "repetition",
        episodes,
        (share - min(share[0], 0.3)) / 0.3,
        f"{share[-1]:.0%} of the responses repeat themselves, against {share[0]:.0%} at first.",
        f"See whether the reward pays for a loop. Try {history.lower_rate()}, or a higher algorithm.kl_coef.",
        is_severe=share >= max(0.7, share[0] + 0.4),
        lag=lag_of_samples(history),
    )


def responses_alike(history: History) -> Iterator[Reading]:
    """Short answers are rightly alike in a task with few classes, so those collapse only with no gain in reward."""
    episodes, alike = history.curve("response_similarity")
    if not len(episodes):
        return
    rewards = history.curve("reward_mean").values
    has_gained = len(rewards) > 2 and rewards[-3:].mean() > rewards[0]
    may_be_classes = has_gained and (history.rows[-1].get("response_length") or 0) < 16
    yield Reading(
        "responses_alike",
        episodes,
        (alike - alike[0]) / max(0.75 - alike[0], 0.3),
        f"Responses to different prompts share {alike[-1]:.0%} of their text, against {alike[0]:.0%} at first.",
        f"See whether one answer can please the reward. Try {history.lower_rate()}, or a higher algorithm.kl_coef.",
        is_severe=(alike >= 0.9) & (not may_be_classes),
        patience=history.episodes_for_a_sign(2),
        lag=lag_of_samples(history),
    )


def length_limit(history: History) -> Iterator[Reading]:
    episodes, cut = history.curve("truncated_fraction", "sampling")
    if not len(episodes):
        return
    limit = history.config.sampling.max_new_tokens
    yield Reading(
        "length_limit",
        episodes,
        (cut - cut[0]) / max(0.4, 0.5 - cut[0]),
        f"{cut[-1]:.0%} of the responses are cut at their limit, against {cut[0]:.0%} at first.",
        f"If they are sound, try sampling.max_new_tokens={2 * limit}. If the reward pays for length, try "
        f"algorithm.overlong_buffer={max(limit // 4, 1)}.",
        patience=history.episodes_for_a_sign(2),
        lag=lag_of_samples(history),
    )


def length_collapse(history: History) -> Iterator[Reading]:
    episodes, tokens = history.curve("response_length", "sampling")
    if not len(episodes):
        return
    yield Reading(
        "length_collapse",
        episodes,
        np.log((tokens[0] + 1) / (tokens + 1)) / np.log(4),
        f"The responses have shrunk from {tokens[0]:.0f} tokens to {tokens[-1]:.1f}.",
        "See what an empty response scores. A length penalty, or algorithm.kl_coef with algorithm.kl_in=reward, pays "
        f"for stopping early: lower it, or try {history.lower_rate()}.",
        is_severe=tokens < 1.5,  # most are nothing but their end token
        lag=lag_of_samples(history),
    )


def tool_calls(history: History) -> Iterator[Reading]:
    signs = {
        "tool_errors": (
            "end in an error",
            "Read the errors in samples/: a tool may be broken, or its description unclear. A slow one needs a higher "
            "rollout.timeout_s.",
        ),
        "malformed_calls": (
            "cannot be parsed",
            f"The policy is losing the format of calls. Try {history.lower_rate()}, or a lower sampling.temperature.",
        ),
    }
    samples = history.config.runtime.sample_per_episode
    for sign, (what, advice) in signs.items():

        def share_of(row: Row, sign: str = sign) -> float | None:
            tried = (row.get("tool_calls") or 0) + (row.get("malformed_calls") or 0)
            return row[sign] / tried if tried * samples >= 4 and row.get(sign) is not None else None

        episodes, share = history.curve(share_of)
        if len(episodes):
            evidence = f"{share[-1]:.0%} of the tool calls {what}, against {share[0]:.0%} at first."
            lag = lag_of_samples(history) if sign == "malformed_calls" else 0
            yield Reading(sign, episodes, (share - min(share[0], 0.2)) / 0.3, evidence, advice, lag=lag)
