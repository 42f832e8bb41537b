"""Prints the plan for a run: its slots, its steps and whether it fits. Needs no cluster and no weights."""

import json
import sys
from textwrap import indent

from flows.launch.arguments import config_from_arguments, run_command
from flows.launch.checks import check_run, lacking
from flows.launch.user_code import check_user_code
from flows.plan.fixes import find_fixes, why_it_does_not_fit
from flows.plan.hardware import plan_for
from flows.plan.render import as_json, as_mermaid, as_text
from flows.plan.unused import unused_models
from stages.chat.loading import template_text


def main() -> None:
    config = config_from_arguments("flows.plan", __doc__)
    plan = plan_for(config)
    check_run(config, plan, weights="as_stored")
    template_text(config.data.chat_template)  # a launch reads it as it pins it
    check_user_code(config, plan)
    for sentence in unused_models(config, plan):
        print(sentence, file=sys.stderr)
    lacks = list(lacking(config, plan))
    if config.plan.format == "json":
        fixes = find_fixes(plan, config) if plan.fits is False else []
        print(json.dumps({**as_json(plan), "would_fit_with": fixes, "launch_needs": lacks}, indent=2))
    elif config.plan.format == "mermaid":
        print(as_mermaid(plan))
    else:
        print(as_text(plan))
        if plan.fits is False:
            print("", *why_it_does_not_fit(plan, config), sep="\n")
        if lacks:
            print("", "Before a launch on this machine", *(indent(lack, "  ") for lack in lacks), sep="\n")


if __name__ == "__main__":
    run_command(main)
