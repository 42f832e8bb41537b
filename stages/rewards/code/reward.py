"""`CodeReward` gives 1 to a response whose last code block passes all of the row's tests, and else 0."""

import time
from contextlib import closing
from functools import partial
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from conf.schema.reward import CallConfig
from stages.chat import Prompt
from stages.rewards.code.asserts import BadTests
from stages.rewards.code.blocks import last_code_block
from stages.rewards.code.cases import Stdio, Suite, read_suite
from stages.rewards.code.running import TOO_SLOW, Attempt
from stages.rewards.reward import Answer, Reward, RewardCall, Sample, TrainerState

ARGUMENTS = {"share": False, "column": None}
# So that one response cannot hold up a step, its other tests fail after so many time-outs, or limits' worth of time.
MOST_TIME_OUTS, MOST_LIMITS = 2, 60


class CodeReward(Reward):
    further_columns = ("open_reasoning",)
    keeps_time, takes_images = True, False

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

    def suite_of(self, prompt: Prompt, row: dict[str, Any]) -> Suite:
        return read_suite(prompt, row, self._column)

    def fault_of_a_row(self, prompt: Prompt, row: dict[str, Any]) -> str:
        """Return why no response to this row could be scored, or "" if one can."""
        try:
            self.suite_of(prompt, row)
        except BadTests as fault:
            return str(fault)
        return ""

    def call(self, samples: list[Sample], state: TrainerState) -> RewardCall:
        (sample,) = samples
        return RewardCall(partial(self.judge, sample), lambda answer: [answer])

    def judge(self, sample: Sample) -> Answer:
        """Return the score, with the first failure as the extra `verdict`. A sandbox that fails raises instead."""
        suite = self.suite_of(sample.prompt, sample.row)
        code = last_code_block(sample.open_reasoning + sample.response)
        if code is None:
            return _answer(0.0, "no code block")
        passed, failures = [], []
        deadline = time.monotonic() + MOST_LIMITS * self._sandbox.timeout_s
        with closing(Attempt(self._sandbox, suite, code)) as attempt:
            for case in suite.cases:
                failure = attempt.failure(case) if time.monotonic() < deadline else TOO_SLOW
                if not failure:
                    passed.append(case)
                    continue
                failures.append(failure)
                if not self._share or failures.count(TOO_SLOW) == MOST_TIME_OUTS:
                    break
        # A program that does nothing prints what some tests expect.
        has_passed_a_real_test = any(not isinstance(case, Stdio) or case.stdout.strip() for case in passed)
        is_paid = has_passed_a_real_test and (self._share or not failures)
        return _answer(len(passed) / len(suite.cases) if is_paid else 0.0, [*failures, "passed"][0])


def _answer(score: float, verdict: str) -> Answer:
    return Answer(score, extras={"verdict": verdict, "stopped": verdict.startswith("stopped")})
