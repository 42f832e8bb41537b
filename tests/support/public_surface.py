"""The public surface as a flat mapping. `python -m tests.support.public_surface` records what is new in it.

Recording only adds. An entry that is stored is a promise to users' programs, so nothing here changes or removes one.
"""

import argparse
import importlib
import inspect
import io
import json
import os
import re
import runpy
import sys
import warnings
from contextlib import redirect_stdout, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from unittest import mock

from conf.load import GROUPS, load_config, options
from conf.schema import Config, ModelConfig
from conf.schema.setting import walk
from conf.schema.workflow import StageConfig
from stages.ops.registry import built_in_ops

STORED = Path(__file__).parents[1] / "fixtures" / "public-surface.json"
COMMANDS = (
    *("ppo", "grpo", "dpo", "online_dpo", "sft", "reward_model", "evaluate", "train"),
    *("resume", "fork", "export", "data", "serve", "plan", "doctor", "report"),
)
MODULES = (
    *("flows", "stages", "stages.stage", "stages.batch", "stages.losses", "stages.estimators", "stages.epochs"),
    *("stages.supervised", "stages.engines.base"),  # the latter has the calls of `context.model`
    *("conf.schema", "conf.errors", "conf.reference", "flows.ui.deployed", "flows.cluster.await_nodes"),
)
OWN_PACKAGES = ("conf", "flows", "stages")
PROTOCOL_METHODS = ("__call__", "__contains__", "__getitem__", "__iter__", "__len__")


def surface(with_imported=False):
    """`with_imported` adds the names that a module only imports, since a name may move if it stays importable."""
    entries = [*_commands(), *_settings(), *_workflows(), *_plan_keys()]
    for module in map(importlib.import_module, MODULES):
        entries += _module(module, with_imported)
    return json.loads(json.dumps(dict(entries)))


def broken(stored, found):
    """A line for each stored entry that is gone or has changed."""
    return [
        f"{key}: was {value!r}, is {found[key]!r}" if key in found else f"{key}: is gone"
        for key, value in stored.items()
        if key not in found or found[key] != value
    ]


def _run(command, *arguments):
    with mock.patch.object(sys, "argv", [command, *arguments]), warnings.catch_warnings(), suppress(SystemExit):
        warnings.simplefilter("ignore", RuntimeWarning)  # that the module was imported before
        runpy.run_module(f"flows.{command}", run_name="__main__")


def _commands():
    for command in COMMANDS:
        show_help = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
        with show_help as shown, mock.patch.dict(os.environ):
            os.environ.pop("PREFECT_SERVER_API_PORT", None)
            _run(command, "--help")
        actions = shown.call_args.args[0]._actions
        yield f"command flows.{command}", [[one.metavar, one.nargs] for one in actions if not one.option_strings]
        for action in actions:
            for flag in action.option_strings:
                yield f"command flows.{command} {flag}", action.default


def _settings():
    config = Config(models={"NAME": ModelConfig()})
    config.workflow.stages["NAME"] = config.workflow.eval["NAME"] = StageConfig()
    for key, default, rules in walk(config):
        yield f"setting {key}", default
        yield from ((f"setting {key} may be {choice}", True) for choice in rules.choices)
        if rules.changeable:
            yield f"setting {key} may change on resume", True


def _workflows():
    """The groups' files, what each workflow sets, and the ops that a workflow may name."""
    yield from ((f"choice {group}={name}", True) for group in GROUPS for name in options(group))
    defaults = dict(_settings())
    for name in options("workflow"):
        for key, value, _ in walk(load_config([f"workflow={name}"])):
            general = re.sub(r"^(models|workflow\.stages|workflow\.eval)\.\w+", r"\1.NAME", key)
            if value != defaults[f"setting {general}"]:
                yield f"workflow {name} {key}", value
    yield from ((f"op {name}", True) for name in built_in_ops())


def _plan_keys():
    def keys(value, path):
        if isinstance(value, dict):
            for key, item in value.items():
                yield f"plan {path}.{key}", True
                yield from keys(item, f"{path}.{key}")
        elif isinstance(value, list):
            for item in value:
                yield from keys(item, f"{path}[]")

    with redirect_stdout(io.StringIO()) as printed:
        _run("plan", "+experiment=llama8b", "plan.format=json")
    return keys(json.loads(printed.getvalue()), "")


def _module(module, with_imported):
    source = inspect.getsource(module)
    yield module.__name__, True
    for name, value in vars(module).items():
        value = getattr(value, "fn", value)  # a Prefect flow
        is_ours = str(getattr(value, "__module__", "")).partition(".")[0] in OWN_PACKAGES
        is_defined = re.search(rf"^(def |class ){name}\b|^{name}[ ,:]", source, re.MULTILINE)
        is_exported = module.__name__ == "conf.schema" and is_ours
        if name in getattr(module, "__all__", ()):
            is_exported = True
            yield f"{module.__name__}.__all__ has {name}", True
        if name.startswith("_") or name == "log" or not (is_defined or is_exported or with_imported):
            continue
        key = f"{module.__name__}.{name}"
        yield key, True
        if is_ours and inspect.isclass(value):
            yield from _class(key, value)
        elif is_ours and inspect.isfunction(value):
            yield from _signature(key, value)


def _class(key, kind):
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] not in OWN_PACKAGES:
            if issubclass(base, BaseException):
                yield f"{key} is a {base.__name__}", True
            continue
        if is_dataclass(base):
            yield from ((f"{key}.{field.name}", True) for field in fields(base) if not field.name.startswith("_"))
        assigned = re.findall(r"self\.([a-z]\w*)(?=[^(\n]* = )", inspect.getsource(base))
        yield from ((f"{key}.{name}", True) for name in assigned)
        for name, member in vars(base).items():
            if not name.startswith("_") or name in PROTOCOL_METHODS:
                yield f"{key}.{name}", True
                if inspect.isroutine(member) and callable(getattr(kind, name)):
                    yield from _signature(f"{key}.{name}", getattr(kind, name))
    if inspect.isfunction(kind.__init__) and not getattr(kind, "_is_protocol", False):
        yield from _signature(key, kind)


def _signature(key, function):
    """A parameter may be added if it has a default, and moves none that can be given by position."""
    parameters = inspect.signature(function).parameters.values()
    required = [one.name for one in parameters if one.default is one.empty and "VAR" not in one.kind.name]
    yield f"{key}() requires", required
    for position, one in enumerate(parameters):
        place = position if "POSITIONAL" in one.kind.name else "keyword"
        yield f"{key}({one.name})", [place] if one.default is one.empty else [place, repr(one.default)]


def record():
    stored = json.loads(STORED.read_text())
    added = {key: value for key, value in surface().items() if key not in stored}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted((stored | added).items())]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(*added, f"Recorded {len(added)} new entries in {STORED.name}.", sep="\n")


if __name__ == "__main__":
    record()
