{{- if .Values.gateway.enabled }}
{{- with .Values.gateway }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "kvrelay.metadata" (list $ "") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvrelay.selector" (list $ "decode") | nindent 6 }}
  targetPorts: [{number: 8100}]
  endpointPickerRef:
    name: {{ quote .endpointPicker.name }}
    port: {number: {{ .endpointPicker.port }}}
    # Any decode worker can answer any request.
    failureMode: FailOpen
{{- if .parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "kvrelay.metadata" (list $ "") | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    # Not /metrics or the probes.
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "kvrelay.name" $ }}}
      {{- if not (include "kvrelay.hasGkeGateway" $) }}
      # An answer may outlast a gateway's default limit. GKE rejects a route that has this field.
      timeouts: {request: 0s}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
