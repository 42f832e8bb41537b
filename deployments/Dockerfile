# From the repository's root:   docker build -f deployments/Dockerfile -t rota .
# To run:                       docker run --gpus all --shm-size=32g --ulimit memlock=-1 -v "$PWD/outputs:/outputs" \
#                                   rota python -m flows.grpo +experiment=gsm8k
#                               Docker's own 64 MB of shared memory are too few for NCCL and for Ray's object store.
# For Slurm:                    enroot import -o rota.sqsh dockerd://rota
# SGLang and DeepSpeed compile kernels at first use, with the devel image's nvcc and with g++.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        g++ python3-venv python3-dev libnuma1 libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/rota
ENV PATH=/opt/rota/bin:$PATH

COPY pyproject.toml README.md LICENSE deployments/constraints-gpu.txt /src/
COPY conf /src/conf
COPY flows /src/flows
COPY stages /src/stages
# KubeRay submits jobs through the dashboard, which is in ray[default].
RUN pip install --no-cache-dir --constraint /src/constraints-gpu.txt '/src[sglang,liger,images]' 'ray[default]'

CMD ["python", "-m", "flows.plan", "+experiment=llama8b"]
