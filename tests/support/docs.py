"""These checks hold what a page of the docs shows against the code. Each yields what does not work."""

import ast
import importlib.util
import pkgutil
import re
import shlex
import textwrap
from dataclasses import fields
from functools import cache

from conf.errors import Refusal
from conf.keys import kind_of
from conf.load import GROUPS, load_config, options
from conf.loading.compose import Sources
from conf.other_names import NAMES
from conf.schema import Config
from conf.schema.setting import members
from conf.sweep import load_sweep
from stages import Context

PACKAGES = ("conf", "flows", "stages")
SECTIONS = "|".join(section.name for section in members(Config))
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r".*\.(py|md|jsonl?|html|yaml|log(\.\d)?)")
WORKFLOW_COMMANDS = {"train": None, "plan": None, "data": None, "doctor": None} | {
    name: name for name in options("workflow")
}
OTHER_SYSTEMS = {
    key.removeprefix("actor_rollout_ref.") for rows in NAMES.values() for row in rows for key in row.verl.split()
}


def blocks(text, *languages):
    return [textwrap.dedent(code) for language, code in BLOCK.findall(text) if language in languages]


def inline_code(text):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", BLOCK.sub("", text))]


def broken_python(text):
    for code in blocks(text, "python"):
        try:
            compile(code, "a block", "exec")
        except SyntaxError as error:
            yield f"{error}: {error.text}"
            continue
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
                yield from (name for name in names if name.split(".")[0] in PACKAGES and not _resolves(name))


def broken_names(text):
    """A name in capitals stands for any name."""
    for code in inline_code(text):
        for prefix, listed in re.findall(r"([\w.]+\.)\{([\w, ]+)\}", code):
            code += "".join(f" {prefix}{name.strip()}" for name in listed.split(","))
        for name in re.findall(r"(?<![\w./-])\w+(?:\.\w+)+(?![\w*/]|\.\w)", code):
            first, second, *_ = name.split(".")
            if FILE_NAME.fullmatch(name) or name in OTHER_SYSTEMS:
                continue
            if first in PACKAGES:
                exists = second.isupper() or _resolves(name)
            elif first in ("Batch", "Ragged"):
                exists = _resolves(f"stages.{name}")
            elif first == "context":
                exists = hasattr(Context, second) or second in {item.name for item in fields(Context)}
            else:
                exists = not re.fullmatch(SECTIONS, first) or second.isupper() or kind_of(name)
            if not exists:
                yield name


def broken_commands(text):
    scripts = [code.replace("\\\n", " ") for code in blocks(text, "bash", "console")]
    variables = dict(re.findall(r'^(\w+)="([^"]*)"', "\n".join(scripts), re.MULTILINE))
    is_refused = "\n".join(blocks(text, "console"))  # such a block shows a command with its refusal
    for line in [*"\n".join(scripts).splitlines(), *inline_code(text)]:
        for command, rest in re.findall(r"python -m flows\.([a-z][\w.]*)(.*)", line):
            rest = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", rest)  # the shell's default
            rest = re.sub(r"\$(\w+)", lambda found: variables.get(found[1], ""), rest)
            if not importlib.util.find_spec(f"flows.{command}"):
                yield f"flows.{command}"
            elif line not in is_refused and (problem := _why_it_does_not_load(command, shlex.join(_words(rest)))):
                yield f"{line}: {problem}"


def broken_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        file = page.parent / target if target else page
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in _anchors(file)):
            yield f"{target}#{anchor}"


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def _words(arguments):
    return shlex.split(re.split(r" [|>] | && ", arguments)[0], comments=True)


@cache
def _why_it_does_not_load(command, arguments):
    words = shlex.split(arguments)
    overrides = [word for word in words if re.match(r"[+~]*[\w.]+=", word) and not word.lower().startswith("key=")]
    if re.search(r"(^| )(--config|-c[dnp] |chatlearn=)", arguments):  # the reader's own files may add keys and groups
        overrides = [word for word in overrides if re.match(rf"[+~]*({SECTIONS})\.", word)]
    elif overrides and command in WORKFLOW_COMMANDS:
        try:
            if {"-m", "--multirun"} & set(words):
                load_sweep(overrides, Sources(), WORKFLOW_COMMANDS[command])
            else:
                load_config(overrides, workflow=WORKFLOW_COMMANDS[command])
        except Refusal as refusal:
            return str(refusal)
    keys = [word.partition("=")[0].lstrip("+~") for word in overrides]
    return next((f"there is no setting {key}" for key in keys if key not in GROUPS and not kind_of(key)), None)
