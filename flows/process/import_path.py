"""Importing this module makes `conf` and `stages` mean Rota's packages, here and in processes that get `sys.path`.

`python -m` looks in the working directory first, where a user may well have a `conf.py` or a `stages/` of their own.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]

for name in ("conf", "stages"):
    found = find_spec(name)
    if not (found and found.origin and Path(found.origin).resolve() == (ROOT / name / "__init__.py").resolve()):
        sys.modules.pop(name, None)
        sys.path.insert(0, str(ROOT))
