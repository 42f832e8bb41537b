"""The command `flows.plan`, in this process."""

import io
import json
import sys
from contextlib import redirect_stdout
from unittest.mock import patch

from flows.plan.__main__ import main


def printed(*overrides):
    with patch.object(sys, "argv", ["flows.plan", *overrides]), redirect_stdout(io.StringIO()) as output:
        main()
    return output.getvalue()


def planned(*overrides):
    return json.loads(printed(*overrides, "plan.format=json"))


def grpo(path, *overrides):
    return ["workflow=grpo", f"models.policy.path={path}", "models.reward.function=math", *overrides]
