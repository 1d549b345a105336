# One NVIDIA GPU of 40 GB or more for each worker, with KV over NCCL. It has never run on one.

image:
  tag: 0.2.0-cuda

model:
  id: Qwen/Qwen3-8B

flags:
  device: cuda
  transport: nccl
  kv-dtype: bf16

sharedMemory: 1Gi

lifecycle:
  startupTimeout: 3600
  drainTimeout: 115

prefill:
  replicas: 2
  flags:
    prefill-chunk: 2048
  resources: &resources
    requests: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}
    limits: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}
  maxSurge: 0
  autoscaling:
    target: 8192
  nodeSelector: &nodes
    nvidia.com/gpu.present: "true"
  tolerations: &tolerations
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # KV should not cross zones, where bytes are slow and paid for.
  affinity: &affinity
    podAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: topology.kubernetes.io/zone
            labelSelector:
              matchLabels: {app.kubernetes.io/name: kvrelay}

decode:
  replicas: 2
  flags:
    max-batch: 128
    remote-prefill-min: 256
  resources: *resources
  # It counts only without `state`.
  maxSurge: 0
  nodeSelector: *nodes
  tolerations: *tolerations
  affinity: *affinity
