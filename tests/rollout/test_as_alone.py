"""Users' code does in a rollout what it does alone, whatever its module holds."""

import json
import textwrap
from contextlib import closing

import pytest

from flows.process.errors import RunFailed
from stages.processes.local import LARGEST_LOG
from tests.rollout.support import CODE, called, results_of, roll, small_run, user_code
from tests.support.in_process import run
from tests.support.rounds import trained_samples

ASK = called("ask")
TOOL = '''

{}def ask() -> int:
    """Answers."""
    return {}
'''
HELD = {
    "openmp": ("import torch\nA = torch.ones(2000, 2000)\nA.mul(2).sum()", "int(A.mul(7).max())"),
    "torch's pool": ("import torch\ntorch.set_num_threads(2)\nA = torch.ones(2000, 2000) * 7", "int(A.abs().max())"),
    "blas": ("import numpy as np\nA = np.eye(600) @ np.eye(600)", "int((A @ A).max() * 7)"),
    "thread pool": (
        "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)\nPOOL.submit(int).result()",
        "POOL.submit(int, '7').result()",
    ),
    "process pool": ("import multiprocessing\nPOOL = multiprocessing.Pool(1)", "POOL.apply(int, ['7'])"),
    "event loop": (
        "import asyncio, threading\nLOOP = asyncio.new_event_loop()\n"
        "threading.Thread(target=LOOP.run_forever, daemon=True).start()",
        "asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 7), LOOP).result()",
    ),
    "open file": ("FILE = open(__file__, 'rb', buffering=0)", "len(FILE.read(4).replace(b'FILE', b'7' * 7))"),
    "log file": ("import logging\nlogging.basicConfig(filename=__file__ + '.log')", "7"),
}
SURVIVE_A_FORK = ("openmp", "blas", "log file")


def written(folder, text):
    (folder / "mine.py").write_text(textwrap.dedent(text))
    return folder / "mine.py"


@pytest.mark.parametrize("kind", HELD)
def test_what_a_module_started_as_it_was_imported_works_in_each_rollout(tmp_path, kind):
    start, value = HELD[kind]
    file = written(tmp_path, start + TOOL.format("", value))
    with closing(user_code(f"rollout.tools={file}:ask", "rollout.timeout_s=30")) as code:
        assert [results_of(roll(code, ASK)) for _ in range(2)] == [["7"], ["7"]]
        assert bool(code.described.why_imported) == (kind not in SURVIVE_A_FORK), "a plain fork is much cheaper"


def test_an_edit_does_not_reach_a_run_whose_rollouts_each_import_the_code(tmp_path):
    file = written(tmp_path, HELD["thread pool"][0] + TOOL.format("", 7))
    with closing(user_code(f"rollout.tools={file}:ask")) as code:
        written(tmp_path, TOOL.format("", 88))
        assert results_of(roll(code, ASK)) == ["7"]


DRAWING = """
    import random, threading, time
    import numpy as np
    import torch

    {start}
    TABLE = np.random.default_rng().random()
    HELD = {{"python": [random.Random(), random.Random(1)]}}
    HELD["numpy"] = np.random.default_rng(), np.random.default_rng(1)
    LEGACY, TORCH = np.random.RandomState(1), torch.Generator().manual_seed(1)


    def hidden(generator=random.Random(2)):
        return generator.random()


    class Drawing:
        SHARED = random.Random(3)

        def __init__(self):
            self.own, self.early = random.Random(4), random.Random().random()
            random.seed(0)

        def reset(self, seed=None, **row):
            generators = [*HELD["python"], *HELD["numpy"], LEGACY, self.SHARED, self.own, random, np.random]
            draws = [generator.random() for generator in (*generators, random.Random(), np.random.default_rng())]
            draws += [torch.rand(1).item(), torch.rand(1, generator=TORCH).item(), hidden(), self.early]
            text = " " + " ".join(map(str, [TABLE, *draws]))
            return {result}

        def {step}(self, action):
            return "", 0, True, False, {{}}
"""


@pytest.mark.parametrize(
    "parts",
    [
        {"start": "", "result": "text", "step": "_step"},
        {"start": "threading.Thread(target=time.sleep, args=[999]).start()", "result": "text, {}", "step": "step"},
    ],
    ids=["forked, in TRL's style", "imported, in Gymnasium's"],
)
def test_a_group_shares_every_draw_and_another_group_shares_none(tmp_path, parts):
    with closing(user_code(f"rollout.environment={written(tmp_path, DRAWING.format(**parts))}:Drawing")) as code:
        first, same, other = (roll(code, group_seed=seed).prompt[0]["content"].split()[1:] for seed in (1, 1, 2))
    assert first == same
    assert set(first) & set(other) == {first[0]}, "only what was drawn at the import"
    assert len(set(first)) == len(first) == 16


COUNTING = """
    import itertools

    NUMBERS = itertools.count()


    class Counting:
        def reset(self, **row):
            return f"Problem {next(NUMBERS)}."
"""


@pytest.mark.slow
def test_an_environment_that_counts_its_problems_stops_the_run_and_one_with_one_problem_does_not(caller, tmp_path):
    settings = [*small_run(caller), "runtime.data_path=null", "runtime.num_episode=1"]
    (tmp_path / "mine").mkdir()
    with pytest.raises(RunFailed, match="every group the same prompt"):
        run(tmp_path / "counts", *settings, f"rollout.environment={written(tmp_path / 'mine', COUNTING)}:Counting")
    run(tmp_path / "one", *settings, f"rollout.environment={CODE}/environments.py:Unrewarded")


@pytest.mark.slow
def test_each_group_of_each_episode_gets_its_own_problem(caller, tmp_path):
    (tmp_path / "mine").mkdir()
    drawn = COUNTING.replace("itertools.count()", "iter(random.Random(0).random, None)").replace("itertools", "random")
    environment = f"rollout.environment={written(tmp_path / 'mine', drawn)}:Counting"
    directory = run(tmp_path / "run", *small_run(caller), "runtime.data_path=null", environment)
    assert len({json.dumps(sample["prompt"]) for sample in trained_samples(directory)}) == 4


def test_a_huge_error_and_endless_printing_have_a_size(tmp_path):
    file = written(
        tmp_path,
        """
        class Loud:
            def reset(self, **row):
                print("y" * 20_000_000)

            def get_reward(self):
                raise ValueError("x" * 20_000_000 + " the end")
        """,
    )
    with closing(user_code(f"rollout.environment={file}:Loud")) as code:
        code.log = tmp_path / "rollout.log"
        error = roll(code).error
    assert len(error) < 10_000
    assert all(words in error for words in ("in get_reward", "ValueError: xxx", "the end"))
    assert [log.stat().st_size <= LARGEST_LOG for log in tmp_path.glob("rollout.log*")] == [True, True]
    assert "the end" in code.log.read_text()
