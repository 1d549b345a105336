{{- if include "kvrelay.hasGkeGateway" . }}
{{- $pool := dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" (include "kvrelay.name" .) }}
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata: {{- include "kvrelay.metadata" (list $ "") | nindent 2 }}
spec:
  targetRef: {{ toJson $pool }}
  default:
    # Often enough to notice a stopping pod within the default lifecycle.drainDelay.
    checkIntervalSec: 2
    timeoutSec: 2
    unhealthyThreshold: 2
    config:
      type: HTTP
      httpHealthCheck:
        requestPath: /health
        portSpecification: USE_FIXED_PORT
        # The admin port never has TLS.
        port: {{ if .Values.tls.secret }}9100{{ else }}8100{{ end }}
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
metadata: {{- include "kvrelay.metadata" (list $ "") | nindent 2 }}
spec:
  targetRef: {{ toJson $pool }}
  default:
    # By default GKE cuts an answer off after 30 seconds.
    timeoutSec: 86400
{{- end }}
