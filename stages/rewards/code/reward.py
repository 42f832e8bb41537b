"""`CodeReward` gives 1 to a response whose last code block passes all of the row's tests, and else 0."""

from contextlib import closing
from functools import partial
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from conf.schema.reward import CallConfig
from stages.chat import Prompt
from stages.rewards.code.asserts import BadTests
from stages.rewards.code.blocks import last_code_block
from stages.rewards.code.cases import Stdio, read_suite
from stages.rewards.code.running import Attempt
from stages.rewards.reward import Answer, Reward, RewardCall, Sample, TrainerState

ARGUMENTS = {"share": False, "column": None}


class CodeReward(Reward):
    further_columns = ("open_reasoning",)
    keeps_time = True

    def __init__(self, call: CallConfig) -> None:
        if unknown := sorted(set(call.args) - set(ARGUMENTS)):
            raise Refusal(f"has no argument '{unknown[0]}'. It takes `share` and `column`.")
        arguments: dict[str, Any] = ARGUMENTS | call.args
        self._share, self._column = arguments["share"], arguments["column"]
        if not (isinstance(self._share, bool) and isinstance(self._column, str | None)):
            raise Refusal("takes true or false as `share`, and a name as `column`.")
        if call.columns:
            raise Refusal("takes its column as call.args.column, so call.columns would do nothing.")

    def load(self, config: Config) -> None:
        self._sandbox = config.sandbox

    def fault_of_a_row(self, prompt: Prompt, row: dict[str, Any]) -> str:
        """Return why no response to this row could be scored, or "" if one can."""
        try:
            read_suite(prompt, row, self._column)
        except BadTests as fault:
            return str(fault)
        return ""

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        (sample,) = samples
        return RewardCall(partial(self.judge, sample), lambda answer: [answer])

    def judge(self, sample: Sample) -> Answer:
        """Return the score, with the first failure as the extra `verdict`. A sandbox that fails raises instead."""
        suite = read_suite(sample.prompt, sample.row, self._column)
        code = last_code_block(sample.open_reasoning + sample.response)
        if code is None:
            return _answer(0.0, "no code block")
        passed, failures = [], []
        with closing(Attempt(self._sandbox, suite, code)) as attempt:
            for case in suite.cases:
                if failure := attempt.failure(case):
                    failures.append(failure)
                    if not self._share:
                        return _answer(0.0, failure)
                else:
                    passed.append(case)
        # A program that does nothing prints what some tests expect.
        has_shown_anything = any(not isinstance(case, Stdio) or case.stdout.strip() for case in passed)
        return _answer(len(passed) / len(suite.cases) if has_shown_anything else 0.0, [*failures, "passed"][0])


def _answer(score: float, verdict: str) -> Answer:
    return Answer(score, extras={"verdict": verdict, "stopped": verdict.startswith("stopped")})
