# GPUDirect-TCPXO, as on Google's A3 Mega nodes. In a container, mount `library_dir`.
# Google qualifies the plugin with NCCL 2.28.7, and the pinned torch brings 2.30.7: run the doctor first.
library_dir: /var/lib/tcpxo/lib64
profile_script: ${network.library_dir}/nccl-env-profile.sh
env:
  NCCL_LIB_DIR: ${network.library_dir}
  NCCL_FASTRAK_CTRL_DEV: enp0s12
  NCCL_SOCKET_IFNAME: enp0s12
  NCCL_FASTRAK_IFNAME: enp6s0,enp7s0,enp13s0,enp14s0,enp134s0,enp135s0,enp141s0,enp142s0
  NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY: /dev/aperture_devices
# Slurm starts the plugin's receive service only for jobs of several nodes. Without it, the plugin times out.
single_node_env:
  NCCL_NET_PLUGIN: none
