# A small cluster without GPUs: 8 allocatable cores and 16 GiB, for models of up to 1.5B parameters.
# Two of each role, so that one can be replaced while the other serves.

flags:
  device: cpu
  weights: int8

prefill:
  replicas: 2
  # There is no room for a fifth pod.
  maxSurge: 0
  resources: &resources
    requests: {cpu: 2, memory: 4Gi}
    limits: {cpu: 2, memory: 4Gi}

decode:
  replicas: 2
  resources: *resources
