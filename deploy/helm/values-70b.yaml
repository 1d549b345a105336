# Goes on top of values-gpu.yaml: a 70B model in bf16, cut among GPUs of 80 GB. It has never run on
# them. The weights take 141 GB, and a token's KV 320 KiB. So four GPUs leave about 150 GB for KV,
# while two would leave next to none.

model:
  id: meta-llama/Llama-3.3-70B-Instruct
  # The model is gated, so this Secret must hold a token that may read it.
  tokenSecret: huggingface

# NCCL joins a pod's GPUs through shared memory where they lack NVLink.
sharedMemory: 8Gi

lifecycle:
  startupTimeout: 7200

prefill:
  replicas: 1
  flags: &flags
    tensor-parallel: 4
  resources: &resources
    requests: {cpu: 16, memory: 128Gi, nvidia.com/gpu: 4}
    limits: {cpu: 16, memory: 128Gi, nvidia.com/gpu: 4}

decode:
  replicas: 1
  flags: *flags
  resources: *resources
