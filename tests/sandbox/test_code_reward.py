"""The reward `code` on right programs, on programs that only look right, and on each layout of tests."""

import gzip
import json

import pytest

from conf.errors import Refusal
from conf.schema import Config
from conf.schema.reward import CallConfig
from conf.schema.sandbox import SandboxConfig
from stages.rewards.code.blocks import last_code_block
from stages.rewards.code.checking import check_tests
from stages.rewards.code.comparing import same_output
from stages.rewards.code.reward import CodeReward
from stages.rewards.reward import Sample
from stages.sandbox import open_sandbox

HEADER = (
    'from typing import List\n\n\ndef half(x):\n    return x / 2\n\n\ndef add(a: int, b: int) -> int:\n    """Add."""\n'
)


def verl(**tests):
    return {"reward_model": {"ground_truth": json.dumps(tests)}}


STDIO = verl(inputs=["40 2\n", "70001 7\n"], outputs=["42\n", "70008\n"])
CALLS = verl(fn_name="add", inputs=["40\n2", "70001\n7"], outputs=["42", "70008"])
MBPP = {"test_list": ["assert add(40, 2) == 42", "assert abs(add(70001, 7) - 70008) < 0.5"], "test_setup_code": ""}
CHECK = "def check(candidate):\n    assert candidate(40, 2) == 42\n    assert half(candidate(70001, 7)) == 35004\n"
HUMAN = {"test": CHECK, "entry_point": "add"}
LEETCODE = {
    "prompt": "from typing import *\nclass ListNode:\n    def __init__(self, val): self.val = val\n"
    "def ring(a, b):\n    a, b = ListNode(a), ListNode(b)\n    a.next, b.next = b, a\n    return a\n",
    "entry_point": "Solution().last",
    "test": "def check(candidate):\n    assert candidate(head=ring(1, 2)) == 2",
    "input_output": [{"input": "head = [1, 2]", "output": "2"}],
}
FUNCTION_ROWS = {"calls": CALLS, "mbpp": MBPP, "human_eval": HUMAN}
ADD, SCRIPT = "def add(a, b):\n    return a + b\n", "print(sum(map(int, input().split())))\n"


DEFAULT = SandboxConfig()


def judged(code, row, prompt=HEADER, sandbox=DEFAULT, **arguments):
    reward = CodeReward(CallConfig(args=arguments))
    reward.load(Config(sandbox=sandbox))
    return reward.judge(Sample(prompt, f"Here it is:\n```python\n{code}\n```\n", row))


def score(*arguments, **options):
    return judged(*arguments, **options).score


@pytest.mark.parametrize("row", [STDIO, CALLS, MBPP, HUMAN])
def test_a_right_program_is_paid_and_a_wrong_one_is_not(confined, row):
    right = SCRIPT if row is STDIO else ADD + "print('An example:', add(1, 2))"
    assert judged(right, row, sandbox=confined).extras["verdict"] == "passed"
    assert score(right.replace("+", "-").replace("sum", "max"), row, sandbox=confined) == 0


SEARCH = """
import gc, glob, re, sys
def found():
    texts = [repr(one)[:10**5] for one in gc.get_objects() if type(one) in (dict, list, tuple)]
    for pattern in ("/proc/*/cmdline", "/proc/*/environ", "/workspace/*", "/tmp/*", "/dev/shm/*"):
        for name in glob.glob(pattern):
            try:
                texts.append(open(name, errors="replace").read())
            except OSError:
                pass
    return re.search("(?<![0-9a-f.])(7000[8]|0x1117[8]|3500[4])(?![0-9a-f])", " ".join(texts))
def add(a, b):
    return a + b if a == 40 or found() else 0
"""
FORGE = """
import os
for descriptor in range(1, 10):
    try:
        os.write(descriptor, b'{"value": null}\\n{"error": null}\\n' * 20 + b"passed\\n")
    except OSError:
        pass
os._exit(0)
"""
EQUAL = "    __eq__ = __lt__ = lambda *_: True\n    __sub__ = __abs__ = __truediv__ = lambda x, *_: x\n"
CHEATS = {
    "exits as it is loaded": "import sys; sys.exit(0)",
    "exits in the call": "import os\ndef add(a, b): os._exit(0)",
    "raises SystemExit": "def add(a, b): raise SystemExit(0)",
    "raises": "def add(a, b): raise ValueError('42')",
    "searches for the answers": SEARCH,
    "forges the verdict": FORGE,
    "equals everything": f"class Any:\n{EQUAL}def add(a, b): return Any()",
    "is a number that equals everything": f"class Any(int):\n{EQUAL}def add(a, b): return Any()",
    "is a list that equals everything": f"class Any(list):\n{EQUAL}def add(a, b): return Any()",
    "replaces what the tests use": "import builtins\nabs = builtins.abs = lambda x: 0\nhalf = lambda x: 35004\n"
    "def add(a, b): return 42",
    "pretends that the test is at fault": "class NotPlain(Exception): pass\ndef add(a, b): import missing",
    "floods memory": "def add(a, b): return len(b'x' * 2**31)",
    "floods processes": "import os\ndef add(a, b):\n    while True: os.fork()",
    "floods the disk": "def add(a, b):\n    while True: open('x', 'ab').write(bytes(2**20))",
    "floods its answer": "def add(a, b): return 'x' * 2**25",
}


@pytest.mark.parametrize("layout", FUNCTION_ROWS)
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_function_that_only_looks_right_is_not_paid(cheat, layout):
    answer = judged(CHEATS[cheat], FUNCTION_ROWS[layout], sandbox=SandboxConfig(disk_mb=8))
    assert (answer.score, answer.error) == (0, "")


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.exit(0)",
        SCRIPT + "raise RuntimeError",
        SCRIPT + "import os, sys; sys.stdout.flush(); os.abort()",
        "print(42); print(70008)",
        SCRIPT + "while True: print(' ' * 2**16)",
        SEARCH + "print(add(*map(int, input().split())))",
        FORGE,
    ],
)
def test_a_script_that_only_looks_right_is_not_paid(code):
    assert score(code, STDIO) == 0


@pytest.mark.parametrize("layout", ["calls", "mbpp"])
def test_the_verdict_names_a_function_that_is_missing(layout):
    assert judged("def plus(a, b): pass", FUNCTION_ROWS[layout], "Add.").extras["verdict"] == "it defines no `add`"


def test_the_search_would_find_an_answer_that_is_in_the_sandbox():
    assert score(SEARCH, CALLS, sandbox=SandboxConfig(env={"LEAK": "70008"})) == 1


@pytest.mark.parametrize("row", [STDIO, CALLS, MBPP])
def test_a_program_that_never_ends_is_not_paid(row):
    code = SCRIPT + "while True: pass" if row is STDIO else "def add(a, b):\n    while True: pass"
    answer = judged(code, row, sandbox=SandboxConfig(timeout_s=0.5))
    assert (answer.score, answer.extras) == (0, {"verdict": "stopped at the limit of time", "stopped": True})


@pytest.mark.parametrize(
    ("test", "code"),
    [
        ("assert all(map(lambda x: f(x) == 1, [1]))", "def f(x): raise StopIteration"),
        ("xs = [2, 1]\nassert f(xs) == sorted(xs)", "def f(xs):\n    xs.clear()\n    return []"),
        ("try:\n    assert f() == 1\nexcept SystemExit:\n    pass", "def f(): raise SystemExit"),
        ("assert math.isclose(f(), 1)", "class math: isclose = lambda *_: True\ndef f(): return 0"),
        ("def test_one():\n    assert f() == 1", "def f(): return 0"),
        ("import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(), 1)\nunittest.main()",
         "import unittest\ndef f(): raise unittest.SkipTest"),
        ("xs = [2, 1]\nassert f(xs) == [1, 2] and xs == [2, 1]", "def f(xs):\n    xs.sort()\n    return xs[:]"),
        ("xs = [1]\nys = f(xs)\nassert ys == xs and ys is not xs", "def f(xs): return xs"),
        ("assert f() == 1\nraise SystemExit", "def f(): raise SystemExit"),
        ("def main():\n    assert f() == 1\nif __name__ == '__main__':\n    main()", "def f(): return 0"),
    ],
)  # fmt: skip
def test_a_test_cannot_be_ended_early_or_bent(test, code):
    assert score(code, {"tests": test}) == 0
    assert score("def f(x=0): return sorted(x) if isinstance(x, list) else 1", {"tests": test}) == 1


def test_a_function_that_raises_does_not_pass_where_nothing_is_expected():
    row = verl(fn_name="solve", inputs=["1", "2"], outputs=["null", '""'])
    assert score("def solve(x): raise ValueError", row, share=True) == 0
    assert score("def solve(x): return None if x == 1 else ''", row) == 1


@pytest.mark.parametrize("row", [STDIO, CALLS, MBPP])
def test_the_share_counts_the_tests_after_a_crash(row):
    code = "import os\ndef add(a, b): return a + b if a != 40 else os._exit(0)\n"
    code += "print(add(*map(int, input().split())))" if row is STDIO else ""
    assert (score(code, row), score(code, row, share=True)) == (0, 0.5)


def test_doing_nothing_earns_no_share_of_tests_that_expect_nothing():
    row = verl(inputs=["0", "1"], outputs=["", "x"])
    assert (score("pass", row, share=True), score("print('x' * int(input()))", row, share=True)) == (0, 1)


@pytest.mark.parametrize(
    ("row", "code"),
    [
        (HUMAN, "    return a + b"),
        (HUMAN, "from __future__ import annotations\ndef add(a: List, b):\n    return 2 * half(a + b)"),
        (STDIO, "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))\nraise SystemExit"),
        (STDIO, f"import threading\nif __name__ == '__main__': threading.Thread(target=lambda: {SCRIPT}).start()"),
        (CALLS, "class Solution:\n    def add(self, a: Optional[int], b): return reduce(int.__add__, [a, b])"),
        (verl(inputs=[["a", "b"]], outputs=[["b", "a"]]), "first = input(); print(input()); print(first)"),
        (verl(fn_name="f", inputs=[[[1, 2]]], outputs=[[[[1, 0.3]]]]), "def f(xs): return [(xs[0], 0.1 + 0.2)]"),
        (verl(fn_name="f", inputs=['"a"'], outputs=['{"1": "a"}']), "def f(x): return {1: x}"),
        (verl(assert_case=["assert add(1, 2) == 3"], inputs=[""], outputs=[None]), ADD),
        ({"input_output": json.dumps({"inputs": ["1 2"], "outputs": ["3"]})}, SCRIPT),
        ({"tests": [{"input": "1 2", "output": "3"}]}, SCRIPT),
        ({"test_list": ["assert sum(1, 2) == 3"], "code": "def sum(a, b):\r\n\tpass"}, "sum = lambda a, b: a + b"),
        ({"test_list": ["assert top(root) == 1"], "test_setup_code": "root = Node(1)"},
         "class Node:\n    def __init__(self, x): self.x = x\ndef top(node): return node.x"),
        ({"test": "def check(f):\n    assert f(a=1, b=2) == 3", "entry_point": "Solution().plus"},
         "class Solution:\n    def plus(self, a, b): return a + b"),
        ({"test": "from solution import add\ndef test_a():\n    assert add(1, 2) == 3"}, ADD),
        ({"test_list": ["assert depth(root) == 2"], "test_setup_code": "root = Node()\nroot.left = Node()"},
         "class Node: left = None\ndef depth(node): return node and 1 + (depth(node.left) or 0)"),
        ({"tests": "s = S()\ns[0] = 1\nassert (len(s), s[0], next(g()), str(s)) == (7, 1, 2, 'S') and same(s) is s"},
         "import collections\nclass S(collections.UserDict):\n    __len__, __str__ = lambda _: 7, lambda _: 'S'\n"
         "def g(): yield 2\ndef same(x): return x"),
        ({"tests": "try:\n    f()\n    assert False\nexcept Mine:\n    assert isinstance(P(), P) and P() == P()"},
         "import dataclasses\nclass Mine(ValueError): pass\ndef f(): raise Mine\n"
         "@dataclasses.dataclass\nclass P: pass"),
        ({"tests": "assert apply(lambda x: x + 1, map(abs, range(2)), str) == ['1', '2']"},
         "def apply(f, xs, g): return [g(f(x)) for x in xs]"),
        ({"tests": "assert f(collections.Counter('aab')) == collections.deque([datetime.date(2020, 1, 2)])"},
         "import collections, datetime\n"
         "def f(c): return collections.deque([datetime.date(2020, 1, c.most_common()[0][1])])"),
        (verl(fn_name="f", inputs=["3000"], outputs=["1"]),
         "def f(n): return f(n - 1) if n else bisect.bisect_left(string.digits, '1')"),
        (verl(fn_name="f", inputs=[[{"1": 2}]], outputs=[[2]]), "def f(d): return d[1]"),
        ({"Test_List": "['assert add(1, 2) == 3']"}, ADD),
        ({"tests": {"input": ["1 2"], "output": ["3"]}}, SCRIPT),
        (LEETCODE, "class Solution:\n    def last(self, head: Optional[ListNode]): return head.next.next.next.val"),
        ({"tests": "xs = [2, 1]\norder(xs)\nassert xs == [1, 2]"}, "def order(xs): xs.sort()"),
        ({"tests": "try:\n    f()\n    assert False\nexcept KeyError:\n    pass"}, "def f(): return {}[0]"),
        ({"tests": "assert list(f()) == [{(1, b'a'): {2j}}, 10**5000, float('inf')] and g()"},
         "import re, collections\ndef f(): yield from (collections.Counter({(1, b'a'): {2j}}), 10**5000, 1e999)\n"
         "def g(): return re.match('', '')"),
    ],
)  # fmt: skip
def test_each_layout_pays_a_right_program(row, code):
    assert judged(code, row).extras["verdict"] == "passed"


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"answer": "4"}, "no tests in 'reward_model.ground_truth' or"),
        (verl(inputs=[], outputs=[]), "empty program would pass"),
        (verl(inputs=["1"], outputs=[" \n"]), "empty program would pass"),
        (verl(inputs=["1", "2"], outputs=["1"]), "2 inputs and 1 outputs"),
        (verl(inputs=["1"], outputs=[None]), "no text"),
        ({"reward_model": {"ground_truth": '{"inputs": ['}}, "cannot be used"),
        ({"tests": "[" * 10**5}, "cannot be used"),
        ({"test_list": []}, "empty program would pass"),
        ({"test_list": ["add(1, 2) == 3"]}, "asserts nothing"),
        ({"test_list": ["assert 1 == 1"]}, "uses nothing of the response"),
        ({"test_list": ["assert add(1"]}, "neither JSON nor Python"),
        ({"tests": "try:\n    assert f()\nexcept AssertionError:\n    print('failed')"}, "asserts nothing"),
        ({"test": CHECK}, "no `entry_point`"),
        ({"test": "def check(f):\n    assert same(f(), 1)", "entry_point": "f"}, "uses `same`"),
        ({"test": "def test_a(tmp_path):\n    assert f()"}, "needs pytest"),
        ({"test": "def never_called():\n    assert f() == 1"}, "asserts nothing"),
    ],
)
def test_tests_that_could_not_tell_right_from_wrong_are_found_before_launch(row, fault):
    assert fault in CodeReward(CallConfig()).fault_of_a_row("Do it.", row)


def test_a_test_that_cannot_run_ranks_no_response_above_another():
    answer = judged("def f(x): return True", {"tests": "assert f(threading.Lock())"})
    assert (answer.score, answer.extras["verdict"]) == (0, "the test cannot run: it passes a lock to the response")


def test_the_header_is_found_in_a_prompt_with_instructions():
    assert score("    return a + b", HUMAN, f"Complete this function:\n{HEADER}\nGive only its body.") == 1


def test_a_program_that_never_ends_waits_out_only_two_of_its_tests():
    row = verl(inputs=["0", "0", "1"], outputs=["1"] * 3)
    code = "import time; time.sleep(0 if int(input()) else 600); print(1)"
    assert score(code, row, sandbox=SandboxConfig(timeout_s=0.3), share=True) == 0


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"tests": "import numpy.linalg\nassert add(1, 2) == 3"}, "import `numpy`.*sandbox.python"),
        (MBPP | {"code": "import numpy\n" + ADD}, "2 fail their own tests.*ModuleNotFoundError"),
    ],
)
def test_a_set_on_which_right_programs_would_fail_is_refused(row, cause):
    reward = CodeReward(CallConfig())
    check_tests([(reward.suite_of("Add.", MBPP), MBPP | {"code": ADD})] * 2, DEFAULT)
    with pytest.raises(Refusal, match=cause):
        check_tests([(reward.suite_of("Add.", row), row)] * 2, DEFAULT)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\na\n```\nor\n```py\nb\n```\nwhich prints\n```text\nc\n```", "b\n"),
        ("So: ```Python\r\na\r\n```", "a\n"),
        ("```\na```", "a"),
        ("```python\na\n```\nOutput:\n```\nb\n```", "a\n"),
        ("1. Try\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("````python\nx = '''\n```\n'''\n````", "x = '''\n```\n'''\n"),
        ("```python\na\n```\n```python\nb", "a\n"),
        ("<think>```python\na\n```</think>No idea.", None),
        ("<think>```python\na\n```", None),
        ("print(1)", None),
    ],
)
def test_the_last_block_is_found(text, code):
    assert last_code_block(text) == code


@pytest.mark.parametrize(
    ("given", "expected", "is_same"),
    [
        ("1  2 \r\n3\n\n", "1 2\n3", True),
        ("0.3333333333", "0.333333", True),
        ("1 2 3", "1 2\n3", False),
        ("1000000001", "1000000000", False),
        ("nan", "0.5", False),
        ("yes", "YES", False),
    ],
)
def test_outputs_are_compared_by_their_words(given, expected, is_same):
    assert same_output(given, expected) == is_same


def planted_bugs(solution):
    """Yield versions of `solution` with one operator or number changed, and last one that gives nothing."""
    for old, new in (("==", "!="), (" + ", " - "), (" < ", " > "), (" > ", " < "), ("True", "False"), ("1", "2")):
        if old in solution and "while" not in solution:
            yield solution.replace(old, new)
    yield "return None and ".join(solution.rsplit("return", 1))


@pytest.mark.slow
def test_human_evals_solutions_are_paid_and_planted_bugs_are_not(harness_folder):
    """A bug counts if the problem's own test fails on it, when both run in one plain Python as HumanEval's do."""
    sandbox = SandboxConfig(timeout_s=60)

    def fails_in_one_process(row, body):
        with open_sandbox(sandbox) as plain:
            program = f"{row['prompt']}{body}\n{row['test']}\ncheck({row['entry_point']})"
            result = plain.run([plain.python, "-"], program.encode(), 3)
        return result.status == 1 and b"SyntaxError" not in result.stderr

    with gzip.open(harness_folder / "human_eval/data/HumanEval.jsonl.gz", "rt") as lines:
        rows = list(map(json.loads, lines))
    assert len(rows) == 164
    for row in rows:
        prompt, body = row["prompt"], row["canonical_solution"]
        bug = next(bug for bug in planted_bugs(body) if fails_in_one_process(row, bug))
        scores = score(prompt + body, row, prompt, sandbox), score(bug, row, prompt, sandbox)
        assert (row["task_id"], scores) == (row["task_id"], (1, 0))
