# Two nodes of 8 GPUs of 80 GB.
device: cuda
num_nodes: 2
gpus_per_node: 8
gpu_memory_gb: 79
host_memory_gb: 1800
