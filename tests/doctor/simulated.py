"""Made-up lines of steps.jsonl, from a model of ranks that work with a sharded forward."""

import numpy as np


def plan(device="cuda", engine="trainer"):
    return {"hardware": {"device": device}, "models": {"policy": {"engine": engine}}}


def step(episode, computing, waiting, transmitting, work, per_host=8, counters=None):
    figures = zip(
        (computing + waiting + transmitting).tolist(),
        waiting.tolist(),
        transmitting.tolist(),
        work.tolist(),
        strict=True,
    )
    ranks = [
        {"rank": rank, "host": f"host{rank // per_host}", "seconds": seconds, "wait_s": wait, "transmit_s": transmit}
        | {
            "tokens": int(flops * 1000),
            "flops": flops * 1e12,
            "peak_bytes": 0,
            **(counters or {}).get(rank // per_host, {}),
        }
        for rank, (seconds, wait, transmit, flops) in enumerate(figures)
    ]
    return {
        **{"episode": episode, "phase": "train", "schedule": "train", "id": "update", "kind": "run", "stage": "update"},
        **{"model": "policy", "pool": "pool", "slots": list(range(len(ranks))), "estimated_peak_bytes": None},
        **{
            "start": 100.0 * episode,
            "end": 100.0 * episode + ranks[0]["seconds"],
            "source": "computed",
            "ranks": ranks,
        },
    }


def run(seed, ranks=512, tp=8, episodes=6, bad_link=None, drag=0.0, slow=None, slower=1.5, uneven=0.03, since=1):
    """Each step has layers that end in a collective of the TP group, and then one of all ranks.

    A rank transmits once the last of its group has arrived, and its group's next layer waits for it. The bad link
    takes 2.5 to 6 times as long, and its group's other ranks take the share `drag` of that delay as transmitting too.
    """
    random = np.random.default_rng(seed)
    pace, link = random.lognormal(0, 0.015, ranks), random.lognormal(0, 0.05, ranks)  # no two devices are the same
    delay, steps = random.uniform(1.5, 5), []
    for episode in range(1, episodes + 1):
        work = np.repeat(random.lognormal(0, uneven, ranks // tp), tp)
        device, wire = pace.copy(), link.copy()
        if slow is not None and episode >= since:
            device[slow] *= slower
        if bad_link is not None and episode >= since:
            wire[bad_link // tp * tp : bad_link // tp * tp + tp] += drag * delay
            wire[bad_link] = 1 + delay
        clock, computing, transmitting = np.zeros((3, ranks))
        for group in (tp, tp, tp, tp, ranks):
            stalls = (random.random(ranks) < 0.002) * random.exponential(1.0, (2, ranks))
            computed = 2.0 * work * device * random.lognormal(0, 0.08, ranks) + stalls[0]
            sent = 0.4 * wire * random.lognormal(0, 0.25, ranks) + stalls[1]
            clock = np.repeat((clock + computed).reshape(-1, group).max(1), group) + sent
            computing, transmitting = computing + computed, transmitting + sent
        steps.append(step(episode, computing, clock - computing - transmitting, transmitting, work))
    return steps
