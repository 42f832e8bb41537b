"""Rewards that need a column of their own task, and so fail on any other task's row."""


def letters(completions, letter, log_metric, **columns):
    completions = [one if isinstance(one, str) else one[-1]["content"] for one in completions]
    log_metric("found", sum(one in text for one, text in zip(letter, completions, strict=True)))
    return [text.count(one) / 4 for one, text in zip(letter, completions, strict=True)]


def length(prompt, response, row):
    return 100.0 * (len(response.encode()) % row["modulus"])


def odd(prompt, response, row):
    return float(len(response.encode()) % 2)


def by_level(prompt, response, row):
    return {"easy": 1.0, "hard": 0.0}.get(row["level"], odd(prompt, response, row))


def only_for_letters(prompt, response, row):
    if not row.get("letter"):
        raise ValueError("this row has no letter")
    return odd(prompt, response, row)


def has_messages(prompt, response, row, messages=None):
    return float(len(messages or ()))
