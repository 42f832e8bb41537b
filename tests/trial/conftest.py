import sys

import pytest

from flows.trial.command import main
from stages.user_code import forget_imported_files
from tests.rollout.conftest import caller  # noqa: F401


@pytest.fixture(autouse=True)
def no_imports_of_earlier_tests(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    forget_imported_files()


@pytest.fixture
def trial(monkeypatch):
    """Runs the command in this process, and gives the results that it has printed."""
    from flows.trial import command

    results, conversations = [], command.conversations
    monkeypatch.setattr(command, "conversations", lambda result: results.append(result) or conversations(result))

    def run(*arguments):
        results.clear()
        monkeypatch.setattr(sys, "argv", ["trial", *map(str, arguments)])
        main()
        return [result.batch for result in results]

    run.results = results
    return run
