# docs/kubernetes.md is the manual.

image:
  repository: kvrelay
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A hub id, or a folder in the image or in `volumes`. With @COMMIT every pod gets the same weights.
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  # A Secret whose key `token` is the hub's.
  tokenSecret: ""
  # A mirror of the hub.
  endpoint: ""
  # A ReadWriteMany claim for the cache. Without one, each pod downloads into an emptyDir.
  cacheClaim: ""

# For both roles, without the dashes: {weights: int8}. A switch is true or false.
flags:
  log-format: json
env: []
volumes: []
volumeMounts: []

# "[::]" where pods have IPv6 addresses.
listenHost: 0.0.0.0

# The size of /dev/shm, which NCCL needs. It counts toward the memory limit.
sharedMemory: ""

# In seconds. The grace period is drainTimeout + 5.
lifecycle:
  # To download and load the model. A container that is restarted resumes its download.
  startupTimeout: 1800
  # Cover your DNS records' TTL. A decode pod gets no traffic before it has run for this long, and a
  # rollout goes on once a new pod has been ready for this long.
  minReady: 30
  # A pod that is told to stop still takes new requests for this long, while balancers forget it.
  drainDelay: 5
  # Open answers have 60% of what the delay leaves of this; then its sessions move.
  drainTimeout: 55

prefill:
  replicas: 1
  flags: {}
  # The limits set the number of threads and the size of the KV pool.
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {cpu: 1, memory: 2Gi}
  # Pods that a rollout may add. With 0, it takes one away first, and so needs no spare GPU.
  maxSurge: 1
  # Pods that evictions may take at one time.
  maxDisrupted: 1
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # Prompt tokens that wait, for each pod.
    target: 512
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""

decode:
  replicas: 1
  flags: {}
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {cpu: 1, memory: 2Gi}
  # Only without `state`: a StatefulSet never surges.
  maxSurge: 1
  maxDisrupted: 1
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # The share of a pod's KV pages that are in use.
    target: 0.7
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  # Keeps sessions on a volume for each pod, in a StatefulSet. Without it they are in memory only.
  state:
    enabled: true
    size: 10Gi
    # The cluster's default if empty.
    storageClass: ""

# Keeps cached prefixes, with their tokens, on disk too.
prefixCache:
  enabled: false
  size: 10Gi
  # A ReadWriteMany claim that all workers share. Without one, each pod has an emptyDir.
  claim: ""

# Publishes the decode workers' prefix caches for a router. The events hold users' tokens.
kvEvents:
  # The subscriber, such as tcp://picker.llm-d.svc:5557. Empty is off.
  endpoint: ""

# Null them where the platform assigns ids.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

service:
  type: ClusterIP
  annotations: {}

tls:
  # A Secret with tls.crt, tls.key and ca.crt. The certificate names SERVICE.NAMESPACE.svc.
  secret: ""
  # Clients need a certificate from that authority too.
  mutual: false

auth:
  # A Secret with the files api-keys and worker-keys, and client-key for the test and the load test.
  # Without one the chart makes random keys, and keeps them across upgrades. Set it if you use
  # `helm template` or Argo CD, which cannot read the keys of the last release.
  secret: ""
  # No keys: whoever can reach a worker can use every session.
  allowAnonymous: false

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the decode workers' APIs, and the metrics. Empty is anyone.
  clients: []
  monitors: []

monitoring:
  # Both need the Prometheus Operator, and the alerts need the PodMonitor.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # What your Prometheus selects them by.
  labels: {}
  interval: 15s
  # The 90th percentiles above which an alert fires.
  firstTokenSeconds: 2
  tokenGapSeconds: 0.1

# An HTTPRoute to an InferencePool of the decode workers.
gateway:
  enabled: false
  # "gke" for GKE's own gateway classes, or "other". If empty, "gke" on a cluster with its policies.
  provider: ""
  # Without any, there is the pool alone, for a route of your own.
  parentRefs: []
  hostnames: []
  # The Service of an endpoint picker, which you install.
  endpointPicker:
    name: ""
    port: 9002

# A Job that runs kvrelay-load in each revision for which this is enabled.
loadTest:
  enabled: false
  args: [--rate=1, --requests=100]
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
