"""`ROTA_TEST_ENGINES=podman=IMAGE,apptainer=IMAGE` adds real engines to the tests that take the fixture `confined`."""

import os

import pytest

from conf.schema.sandbox import SandboxConfig

REAL = dict(entry.split("=", 1) for entry in os.environ.get("ROTA_TEST_ENGINES", "").split(",") if entry)


@pytest.fixture(params=["bubblewrap", *REAL])
def confined(request):
    return SandboxConfig(backend=request.param, image=REAL.get(request.param))
