"""The order of the Slurm script's steps on two nodes with containers, which the real one-node Slurm cannot show."""

import os
import subprocess

import pytest

from tests.support.processes import ROOT

DOUBLES = {
    "scontrol": 'if [ "$2" = hostnames ]; then printf "a\\nb\\n"; else echo NodeAddr=127.0.0.1; fi',
    "enroot": 'echo "enroot $*" >>"$STEPS"',
    # Only the nodes' keeper really runs, once for both nodes. Ray's steps last until they are ended.
    "srun": """
case "$*" in
*keep_node*) while [ "$1" != bash ]; do shift; done; echo ready; exec "$@" ;;
*--block*) echo "$*" >>"$STEPS"; exec sleep 60 ;;
*"await_nodes "*" 1") until grep -q -e --head "$STEPS"; do sleep 0.05; done; echo "$*" >>"$STEPS" ;;
*"await_nodes "*) until grep -q -e --address "$STEPS"; do sleep 0.05; done; echo "$*" >>"$STEPS" ;;
*flows.ppo*) echo "$* $(ls "$ROTA_LOCAL_DIR"/*)" >>"$STEPS"; exit "$STATUS" ;;
*) echo "$*" >>"$STEPS" ;;
esac""",
}


@pytest.mark.parametrize("status", [0, 1])
def test_containers_come_first_then_the_head_then_the_others_and_nothing_is_left(tmp_path, status):
    for folder in ("bin", "local"):
        (tmp_path / folder).mkdir()
    for name, script in DOUBLES.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        **{"HOME": str(tmp_path), "STEPS": str(tmp_path / "steps"), "STATUS": str(status)},
        **{"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "SLURM_CPUS_ON_NODE": "2"},
        **{"ROTA_IMAGE": "rota.sqsh", "ROTA_LOCAL_DIR": str(tmp_path / "local")},
    }
    command = ["bash", ROOT / "deployments" / "slurm" / "rota.sbatch", "flows.ppo"]
    assert subprocess.run(command, env=env, cwd=tmp_path, timeout=60).returncode == status

    create, head, listening, other, complete, flow, removal = (tmp_path / "steps").read_text().splitlines()
    assert all(words in create for words in ("--nodes=2", "--container-image=rota.sqsh", "--container-name=rota-7"))
    for step in (head, listening, other, complete, flow):
        assert "--container-name=rota-7" in step
        assert "--container-image" not in step
    assert all(f"HOME={tmp_path}/local/" in step for step in (head, other))
    assert ("--head" in head, listening[-1], "--nodelist=b" in other, complete[-1]) == (True, "1", True, "2")
    assert flow.endswith("ray_bootstrap_config.yaml")
    assert removal == "enroot remove --force pyxis_7_rota-7"
    assert list((tmp_path / "local").iterdir()) == []
