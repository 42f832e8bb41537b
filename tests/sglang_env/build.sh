#!/usr/bin/env bash
# Builds an environment in which the real SGLang server runs on a CPU, for the tests.
# Usage: tests/sglang_env/build.sh [DIR]      (default: .venv-sglang in the repository's root)
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
target=${1:-$here/../../.venv-sglang}
recipe=$(cat "$here/build.sh" "$here/requirements.txt" | sha256sum)
if [ "$(cat "$target/recipe" 2>/dev/null)" = "$recipe" ]; then
    echo "$target is up to date"
    exit 0
fi

[ -x "$target/bin/python" ] || "${PYTHON:-python3}" -m venv "$target"
install() { "$target/bin/python" -m pip install --quiet --disable-pip-version-check "$@"; }
install torch==2.13.0
install torch==2.13.0 --requirement "$here/requirements.txt"
install --no-deps sglang==0.5.23 torchvision==0.28.0

packages=$("$target/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cat >"$packages/sgl_kernel.py" <<'PYTHON'
"""Stands in for SGLang's compiled kernels: any name imports, and raises when it is called."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not in this test environment")

    return missing
PYTHON
# This torchvision was built for another torch, so its operators cannot be registered. No text model uses them.
module=torchvision._meta_registrations
echo "import sys, types; sys.modules['$module'] = types.ModuleType('$module')" >"$packages/no_vision_operators.pth"

echo "$recipe" >"$target/recipe"
echo "built $target"
