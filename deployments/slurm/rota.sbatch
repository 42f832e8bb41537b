#!/usr/bin/env bash
# Starts Ray across the allocation and runs a flow on it. After a requeue, the same run goes on.
#
#   sbatch --nodes=4 --gpus-per-node=8 deployments/slurm/rota.sbatch flows.ppo +experiment=llama70b
#
# ROTA_OUTPUT_DIR   the run directory, on a shared file system (default: outputs/slurm-JOB_ID)
# ROTA_PYTHON       the interpreter that has Rota (default: python)
# ROTA_IMAGE        an enroot image to run in, through pyxis; ROTA_MOUNTS adds mounts, as in --container-mounts
# ROTA_RAY_OPTIONS  further flags for `ray start`, such as --num-cpus=8
#
#SBATCH --job-name=rota
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

[ $# -ge 1 ] || { echo "Usage: sbatch [OPTIONS] rota.sbatch MODULE [KEY=VALUE ...]" >&2; exit 2; }
module=$1
shift
python=${ROTA_PYTHON:-python}
output_dir=$(realpath -m "${ROTA_OUTPUT_DIR:-outputs/slurm-$SLURM_JOB_ID}")
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
read -ra ray_options <<<"${ROTA_RAY_OPTIONS:-}"

# Ray's head asks three clouds' metadata services where it runs, unless its home has this file.
ray_home=$output_dir/ray-home
mkdir -p "$ray_home"
echo '{}' >"$ray_home/ray_bootstrap_config.yaml"
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_worker_niceness=0
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface} PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
# Ray's ports are open to the cluster's network, so only this job gets the key.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# SQLite does not belong on a shared file system. With PREFECT_API_URL set, this is not used.
export PREFECT_HOME=${PREFECT_HOME:-/tmp/rota-prefect-$SLURM_JOB_ID}

step=(srun --nodes=1 --ntasks=1 --overlap --cpus-per-task="$SLURM_CPUS_ON_NODE")
if [ -n "${ROTA_IMAGE:-}" ]; then
    mkdir -p "$HF_HOME"
    # One named container on each node, so that the driver finds Ray's sockets.
    step+=(--container-image="$ROTA_IMAGE" --container-name="rota-$SLURM_JOB_ID" --container-workdir="$PWD"
        --container-mounts="$PWD,$output_dir,$HF_HOME${ROTA_MOUNTS:+,$ROTA_MOUNTS}")
fi

address_of() {
    local name
    name=$(scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    getent ahostsv4 "$name" | awk 'NR == 1 { print $1 }'
}
head=$(address_of "${nodes[0]}")

ray_steps=()
start_ray() {
    local node=$1
    shift
    "${step[@]}" --nodelist="$node" env HOME="$ray_home" "$python" -m ray.scripts.scripts start --block \
        --node-ip-address="$(address_of "$node")" "${ray_options[@]}" "$@" >>"$ray_home/$node.log" 2>&1 &
    ray_steps+=($!)
}
trap 'kill "${ray_steps[@]}" 2>/dev/null || true' EXIT

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$head:$port"
done

"${step[@]}" --nodelist="${nodes[0]}" "$python" -m flows.cluster.await_nodes "$head:$port" "${#nodes[@]}"
"${step[@]}" --nodelist="${nodes[0]}" "$python" -m "$module" "$@" \
    "cluster.address=$head:$port" "runtime.output_dir=$output_dir"
