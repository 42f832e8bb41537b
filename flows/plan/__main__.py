"""Print the plan for a run: its slots, its steps, whether it fits and its time. This needs no cluster or weights."""

import json
import sys
from textwrap import indent

from conf.errors import Refusal
from flows.launch.arguments import config_from_arguments, run_command
from flows.launch.calibration import calibrate
from flows.launch.checks import check_effects, check_run, lacking
from flows.launch.layout import chooser_for
from flows.launch.row_lengths import measured_rows
from flows.launch.user_code import check_user_code
from flows.plan.estimates.fetching import fetch_configs
from flows.plan.estimates.rehearsal import overflows, rehearse
from flows.plan.estimates.timing import with_timing
from flows.plan.hardware import hardware_for, plan_for
from flows.plan.render import as_json, as_mermaid, as_text
from flows.plan.render_rehearsal import rehearsal_json, rehearsal_text
from flows.plan.search.advice import SearchResults, advise, idle_gpus, what_holds_it_back
from flows.plan.search.fixes import find_fixes, long_rows_to_leave_out, why_it_does_not_fit
from stages.chat.loading import template_text


def main() -> None:
    given = config_from_arguments("flows.plan", __doc__)
    if given.plan.format == "mermaid" and given.plan.rehearse:
        raise Refusal("plan.format=mermaid has no place for what plan.rehearse finds. Use text or json.")
    not_fetched = fetch_configs(given)
    if not_fetched and given.plan.search:
        raise Refusal(not_fetched[0])
    hardware = hardware_for(given)
    data_faults = []
    try:
        given.row_lengths = measured_rows(given, may_download=False)
    except Refusal as refusal:  # a plan needs no data, but a launch does
        data_faults.append(str(refusal))
    calibration = calibrate(given, hardware)
    chooser = chooser_for(given, hardware, calibration)
    found = chooser.search() if given.plan.search else None
    searched = SearchResults(chooser, found, chooser.running_ahead()) if found and found.candidates else None
    config = searched.found.candidates[0].config if searched else given
    why_none = chooser.why_none() if found and not searched else []
    try:
        plan = with_timing(plan_for(config), config, calibration)
    except Refusal as refusal:
        raise Refusal("\n".join([str(refusal), *why_none])) from None
    check_run(config, plan, weights="as_stored")
    template_text(config.data.chat_template)  # a launch reads it as it pins it
    check_user_code(config, plan)
    for sentence in (*not_fetched, *check_effects(given, plan)):
        print(sentence, file=sys.stderr)
    if config.plan.format == "mermaid":
        print(as_mermaid(plan))
        return

    if searched:
        advice = [idle, *what_holds_it_back(plan, chooser)] if (idle := idle_gpus(plan)) else []
    else:
        advice = why_none or advise(plan, chooser)
    rehearsed = rehearse(plan, config) if config.plan.rehearse else None
    lacks = [*lacking(config, plan), *data_faults]
    advice += overflows(plan, rehearsed or [])
    if config.plan.format == "json":
        fixes = find_fixes(plan, config) if plan.fits is False else []
        advice += long_rows_to_leave_out(plan, config) if plan.fits is False else []
        extras: dict[str, object] = {"would_fit_with": fixes, "advice": advice, "launch_needs": lacks}
        if rehearsed is not None:
            extras["rehearsal"] = rehearsal_json(rehearsed)
        print(json.dumps(as_json(plan) | extras | (searched.as_json() if searched else {}), indent=2))
        return
    print(as_text(plan))
    if rehearsed is not None:
        print("", rehearsal_text(rehearsed), sep="\n")
    if searched:
        print("", searched.as_text(), sep="\n")
    if plan.fits is False:
        print("", *why_it_does_not_fit(plan, config), sep="\n")
    if advice:
        print("", *advice, sep="\n")
    if lacks:
        print("", "Before a launch on this machine", *(indent(lack, "  ") for lack in lacks), sep="\n")


if __name__ == "__main__":
    run_command(main)
