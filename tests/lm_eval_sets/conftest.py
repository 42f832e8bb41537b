import sys
from pathlib import Path

import pytest

FOLDER = Path(sys.prefix, "lm-eval")


@pytest.fixture(scope="session")
def with_lm_eval():
    """It stays on the path, since transformers remembers that it has found SciPy there."""
    if not (FOLDER / "installed").exists():
        pytest.skip("needs `make .venv/lm-eval/installed`")
    sys.path.append(str(FOLDER))
