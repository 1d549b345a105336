# Goes on top of values-cpu.yaml or values-gpu.yaml: TLS, your own keys, autoscaling and monitoring.
# It needs the two Secrets, the Prometheus Operator, and deploy/prometheus-adapter.yaml.

tls:
  secret: kvrelay-tls

auth:
  secret: kvrelay-keys

prefill:
  autoscaling: &autoscaling
    enabled: true
    minReplicas: 2

decode:
  autoscaling: *autoscaling

networkPolicy:
  monitors:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  podMonitor: true
  alerts: true
  dashboard: true
