# From the repository's root:   docker build -f deployments/Dockerfile -t rota .
# For Slurm:                    enroot import -o rota.sqsh dockerd://rota
# The devel image has nvcc, with which SGLang and DeepSpeed compile kernels at first use.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv python3-dev libnuma1 libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/rota
ENV PATH=/opt/rota/bin:$PATH

COPY pyproject.toml README.md LICENSE deployments/constraints-gpu.txt /src/
COPY conf /src/conf
COPY flows /src/flows
COPY stages /src/stages
RUN pip install --no-cache-dir --constraint /src/constraints-gpu.txt '/src[sglang]'

CMD ["python", "-m", "flows.plan", "+experiment=llama8b"]
