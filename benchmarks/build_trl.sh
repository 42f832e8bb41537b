#!/usr/bin/env bash
# Builds the environments of TRL, which is no dependency of Rota. They see Rota's own torch and transformers,
# so that both sides of a comparison compute with the same libraries.
set -euo pipefail
cd "$(dirname "$0")/.."

packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# 1.12.0 is the last release with PPO. GRPO is run on the newest too.
for version in 1.12.0 1.20.0; do
    environment=.venv-trl-$version
    [ -x "$environment/bin/python" ] || .venv/bin/python -m venv "$environment"
    packages .venv >"$(packages "$environment")/rota.pth"
    "$environment/bin/python" -m pip install --quiet --disable-pip-version-check "trl==$version"
done
