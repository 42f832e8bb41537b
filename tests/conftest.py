import io
import logging
import os
import secrets
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from flows.process.environment import LOOPBACK, turn_telemetry_off

# Set before Ray or Prefect is imported: no test reaches an outside address or the user's own Prefect database.
turn_telemetry_off()
os.environ.update(LOOPBACK)
_prefect_home = tempfile.TemporaryDirectory(prefix="rota-prefect-", ignore_cleanup_errors=True)
os.environ["PREFECT_HOME"] = _prefect_home.name
os.environ.pop("PREFECT_API_URL", None)
for _name in ("RAY_ADDRESS", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH"):
    os.environ.pop(_name, None)
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # Ray wants one by default, and the user's home stays untouched
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the tests run on the CPU of any machine. `make gpu-check` is for its GPU
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and results must not depend on a thread count

settings.register_profile(
    "rota", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("rota")


@pytest.fixture
def warned():
    """Rota's warnings so far, as one text. `caplog` would not do: DeepSpeed raises the level of its handler."""
    stream = io.StringIO()
    handler = logging.StreamHandler(stream)
    handler.setLevel(logging.WARNING)
    logging.getLogger("rota").addHandler(handler)
    yield stream.getvalue
    logging.getLogger("rota").removeHandler(handler)


@pytest.fixture(scope="session")
def harness_folder():
    folder = Path(sys.prefix, "harnesses")
    if not (folder / "installed").exists():
        pytest.skip("needs `make .venv/harnesses/installed`")
    return folder
