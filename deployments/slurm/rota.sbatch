#!/usr/bin/env bash
# Starts Ray across the allocation and runs a flow on it. After a requeue, the same run goes on.
#
#   sbatch --nodes=4 --gpus-per-node=8 deployments/slurm/rota.sbatch flows.ppo +experiment=llama70b
#
# ROTA_OUTPUT_DIR   the run directory, on a shared file system (default: outputs/slurm-JOB_ID)
# ROTA_PYTHON       the interpreter that has Rota (default: python)
# ROTA_IMAGE        an enroot image to run in, through pyxis; ROTA_MOUNTS adds mounts, as in --container-mounts
# ROTA_LOCAL_DIR    a folder on each node's own disk, for kernel caches and Prefect's database (default: /tmp)
# ROTA_RAY_OPTIONS  further flags for `ray start`, such as --num-cpus=8
#
#SBATCH --job-name=rota
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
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

logs=$output_dir/ray-logs
mkdir -p "$logs"
# The home of Ray and its workers. Kernel caches go there, and their locks are unsafe on a shared file system.
local_home=${ROTA_LOCAL_DIR:-/tmp}/rota-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
container=${ROTA_IMAGE:+rota-$SLURM_JOB_ID}
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_worker_niceness=0
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface} PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
# Ray's ports are open to the cluster's network, so only this job gets the key.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# SQLite does not belong on a shared file system. With PREFECT_API_URL set, this is not used.
export PREFECT_HOME=${PREFECT_HOME:-$local_home/prefect}

# Runs on each node, outside the container, and tidies up when its input ends. It has to be running by then:
# a job that was cancelled or requeued can start no further step.
keep_node() {
    local home=$1 container=$2
    mkdir -m 700 "$home" || exit
    # Ray's head asks three clouds' metadata services where it runs, unless its home has this file.
    echo '{}' >"$home/ray_bootstrap_config.yaml"
    echo ready
    trap : TERM
    cat >/dev/null
    trap '' TERM
    rm -rf "$home"
    if [ -n "$container" ]; then
        # pyxis has one name for each value of its container_scope.
        enroot remove --force "pyxis_${SLURM_JOB_ID}_$container" 2>/dev/null ||
            enroot remove --force "pyxis_$container" 2>/dev/null || true
    fi
}
on_all=(srun --nodes="${#nodes[@]}" --ntasks="${#nodes[@]}" --overlap --kill-on-bad-exit)
coproc keepers { "${on_all[@]}" bash -c "$(declare -f keep_node); keep_node \"\$@\"" - "$local_home" "$container"; }
keepers_step=$! keepers_input=${keepers[1]} ray_steps=()
finish() {
    kill "${ray_steps[@]}" 2>/dev/null || true
    for pid in "${ray_steps[@]}"; do wait "$pid" || true; done
    exec {keepers_input}>&-
    wait "$keepers_step" || true
}
trap finish EXIT
for _ in "${nodes[@]}"; do
    read -r -t 300 -u "${keepers[0]}" _ || { echo "A node could not make $local_home. Set ROTA_LOCAL_DIR." >&2; exit 1; }
done

step=(srun --nodes=1 --ntasks=1 --overlap --cpus-per-task="$SLURM_CPUS_ON_NODE")
if [ -n "$container" ]; then
    mkdir -p "$HF_HOME"
    # One named container on each node, so that the driver finds Ray's sockets. Two steps would race to create it.
    inside=(--container-name="$container" --container-workdir="$PWD"
        --container-mounts="$PWD,$output_dir,$HF_HOME,$local_home${ROTA_MOUNTS:+,$ROTA_MOUNTS}")
    "${on_all[@]}" --container-image="$ROTA_IMAGE" "${inside[@]}" true
    step+=("${inside[@]}")
fi

address_of() {
    local name
    name=$(scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    getent ahostsv4 "$name" | awk 'NR == 1 { print $1 }'
}
head=$(address_of "${nodes[0]}")

start_ray() {
    local node=$1
    shift
    "${step[@]}" --nodelist="$node" env HOME="$local_home" "$python" -m ray.scripts.scripts start --block \
        --node-ip-address="$(address_of "$node")" "${ray_options[@]}" "$@" >>"$logs/$node.log" 2>&1 &
    ray_steps+=($!)
}
await_nodes() {
    "${step[@]}" --nodelist="${nodes[0]}" "$python" -m flows.cluster.await_nodes "$head:$port" "$1"
}

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
await_nodes 1
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$head:$port"
done
[ "${#nodes[@]}" -eq 1 ] || await_nodes "${#nodes[@]}"

"${step[@]}" --nodelist="${nodes[0]}" "$python" -m "$module" "$@" \
    "cluster.address=$head:$port" "runtime.output_dir=$output_dir"
