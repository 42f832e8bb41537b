# One run on a Ray cluster of its own, for KubeRay 1.6 or later. This file has not run on Kubernetes.
#
#   kubectl create secret generic hugging-face --from-literal=token=...     # Llama 3 is gated
#   kubectl apply -f deployments/kuberay/rayjob.yaml
#
# It needs the image of deployments/Dockerfile in your registry, and a ReadWriteMany claim named rota-shared.
#
# Three lines depend on the site's network, and are marked. They are set for RoCE with the RDMA shared device plugin.
# On InfiniBand, leave out network=roce. NCCL_NET=IB stops the job where RDMA does not work, since NCCL would otherwise
# take TCP, which is several times slower. On a cluster with no RDMA, take all three out.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rota-llama70b
spec:
  # The cluster's address comes in RAY_ADDRESS. A retry has the same run directory, so it resumes.
  entrypoint: >-  # site: the network's profile and transport
    python -m flows.ppo +experiment=llama70b runtime.output_dir=/shared/runs/llama70b
    network=roce +network.env.NCCL_NET=IB
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true  # Rota asks for the GPUs that its plan needs, and waits for them
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # only the driver runs here
      template:
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/rota:0.1.0
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hugging-face, key: token, optional: true}}}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_worker_niceness, value: "0"}
              resources:
                limits: {cpu: "8", memory: 64Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes: &volumes
            - {name: shared, persistentVolumeClaim: {claimName: rota-shared}}
            - {name: shared-memory, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                env: *env
                securityContext:
                  capabilities: {add: [IPC_LOCK]}  # site: RDMA pins the memory that it registers
                resources:
                  limits:
                    cpu: "96"
                    memory: 1800Gi
                    nvidia.com/gpu: "8"
                    rdma/rdma_shared_device_a: "1"  # site: the name that `kubectl describe node` gives its RDMA devices
                volumeMounts: *mounts
            volumes: *volumes
