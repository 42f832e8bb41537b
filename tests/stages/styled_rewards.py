"""A user's file of rewards in other systems' styles, for test_reward_styles.py."""

import asyncio
import functools
import os
import time

import numpy as np


def trl_echo(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
    seen = zip(prompts, completions, completion_ids, strict=True)
    log_extra("seen", [repr(one) for one in seen])
    log_extra("columns", [repr({name: values[row] for name, values in columns.items()}) for row in range(len(prompts))])
    log_metric("step", trainer_state.global_step)
    return [len(prompts)] * len(prompts)


def trl_number(completions, **kwargs):
    """Starts a loop of its own, as a function does that asks a service about its whole batch."""
    asyncio.run(asyncio.sleep(0))
    return [None if text == "none" else float(text) for text in completions]


def trl_topic(completions, topic, **kwargs):
    return [float(len(text)) if name == "maths" else None for text, name in zip(completions, topic, strict=True)]


def trl_other_topic(completions, topic, **kwargs):
    return [None if name == "maths" else -1.0 for name in topic]


def trl_scaled(completions, scale=1, **kwargs):
    return np.array([scale * len(text) for text in completions])


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def for_each(function):
    @functools.wraps(function)
    def wrapper(completions, **kwargs):
        return [function(text) for text in completions]

    return wrapper


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    async def __call__(self, completions, **kwargs):
        return trl_scaled(completions, self.scale)


def make(scale):
    return lambda completions, **kwargs: trl_scaled(completions, scale)


def hidden(**kwargs):
    return trl_scaled(**kwargs)


decorated, mapped = logged(trl_scaled), for_each(lambda text: len(text))
partial, instance = functools.partial(trl_scaled, scale=3), Scaled(3)


def verl_dict(data_source, solution_str, ground_truth, extra_info=None):
    if solution_str == "none":
        return None
    right = solution_str == ground_truth
    return {"score": extra_info["index"] + right, "acc": right, "source": data_source, "mean": 5}


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, bonus=0):
    return [
        {"score": bonus + (given == truth), "size": len(solution_strs)}
        for given, truth in zip(solution_strs, ground_truths, strict=True)
    ]


def verl_unfilled(solution_str, ground_truth, tokenizer):
    return 0


def openrlhf(queries, prompts, labels, **kwargs):
    rewards = np.array([len(query) - len(prompt) for query, prompt in zip(queries, prompts, strict=True)], float)
    logs = {"query": queries, "label": labels, "size": np.float32(len(queries))}
    return {"rewards": rewards, "scores": rewards > 0, "extra_logs": logs}


def openrlhf_single(queries, prompts, labels):
    return {"rewards": float(labels[0])}


WAITING = []


async def together(prompt, response, row):
    """Answers only once `row["count"]` calls are in flight in this process."""
    WAITING.append(response)
    while len(WAITING) < row["count"]:
        await asyncio.sleep(0.01)
    return int(response)


async def unruly(prompt, response, row):
    await asyncio.sleep(0.05)
    if response == "crash":
        os._exit(3)
    if response == "block":
        time.sleep(600)
    return int(response)
