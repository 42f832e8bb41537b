"""`Options` are a trial's own flags. All other arguments are a run's."""

import argparse
import json
from dataclasses import dataclass, field
from typing import Any

from conf.errors import Refusal

DESCRIPTION = "Make a few rollouts with a run's settings, and print each with its score. Nothing is trained or stored."


@dataclass(frozen=True)
class Options:
    prompts: int = 2
    held_out: bool = False
    task: str | None = None
    watch: bool = False
    url: str | None = None
    model: str | None = None
    api_key_env: str | None = None
    request: dict[str, Any] = field(default_factory=dict)


def split_arguments(arguments: list[str]) -> tuple[Options, list[str], str]:
    """Return the trial's options, the arguments that are left, and the description for `--help`."""
    parser = argparse.ArgumentParser("python -m flows.trial", argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    add = parser.add_argument_group("the trial's own options").add_argument
    add("--prompts", type=int, default=Options.prompts, metavar="N", help="how many prompts, each with its group (2)")
    add("--held-out", action="store_true", help="evaluate on the held-out rows, in place of the first episode's")
    add("--task", metavar="NAME", help="only this task")
    add("--watch", action="store_true", help="keep the model, and run again when a file changes")
    add("--url", help="take the responses from this OpenAI-compatible base URL")
    add("--model", metavar="NAME", help="that endpoint's name for its model")
    add("--api-key-env", metavar="VARIABLE", help="the environment variable that holds its key")
    add(
        "--request", type=_fields, default={}, metavar="JSON", help="further fields of its requests. A null removes one"
    )
    given, left = parser.parse_known_args(arguments)
    options = Options(**vars(given))
    _check(options)
    return options, left, f"{DESCRIPTION}\n\n{parser.format_help()}"


def _fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"seed": null}'""")
    return fields


def _check(options: Options) -> None:
    if options.prompts < 1:
        raise Refusal(f"--prompts is {options.prompts}; it must be at least 1.")
    if options.url is None:
        for name in ("model", "api_key_env", "request"):
            if getattr(options, name):
                raise Refusal(f"--{name.replace('_', '-')} would do nothing without --url.")
    elif not options.url.startswith(("http://", "https://")):
        raise Refusal("--url must start with http:// or https://, as in http://localhost:8000/v1.")
    elif not options.model:
        raise Refusal("--url needs --model, the name that the endpoint has for its model.")
    for name in ("model", "messages", "tools", "stream", "n"):
        if name in options.request:
            raise Refusal(f"--request cannot set `{name}`, since Rota decides that field.")
