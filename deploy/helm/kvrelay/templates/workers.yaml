{{- if ge (int .Values.lifecycle.drainDelay) (int .Values.lifecycle.drainTimeout) }}
{{- fail "lifecycle.drainTimeout includes lifecycle.drainDelay, so it must be the longer" }}
{{- end }}
{{- if and .Values.auth.secret .Values.auth.allowAnonymous }}
{{- fail "auth.allowAnonymous turns the keys of auth.secret off; set only one of them" }}
{{- end }}
{{- include "kvrelay.refuseLosingSessions" . }}
{{- range $role := list "prefill" "decode" }}
{{- $it := list $ $role }}
{{- $own := get $.Values $role }}
{{- $kind := include "kvrelay.kind" $it }}
---
apiVersion: apps/v1
kind: {{ $kind }}
metadata: {{- include "kvrelay.metadata" $it | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "kvrelay.selector" $it | nindent 6 }}
  minReadySeconds: {{ $.Values.lifecycle.minReady }}
  {{- if eq $kind "Deployment" }}
  strategy:
    rollingUpdate:
      maxSurge: {{ $own.maxSurge }}
      maxUnavailable: {{ if $own.maxSurge }}0{{ else }}1{{ end }}
  progressDeadlineSeconds: {{ add $.Values.lifecycle.startupTimeout $.Values.lifecycle.minReady 600 }}
  {{- else }}
  serviceName: {{ include "kvrelay.name" $ }}-decode
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ $own.state.size }}}
        {{- with $own.state.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
  template:
    metadata:
      {{- include "kvrelay.labels" $it | nindent 6 }}
      {{- with $own.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec: {{- include "kvrelay.workerPod" $it | nindent 6 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvrelay.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: {{ $own.maxDisrupted }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvrelay.selector" $it | nindent 6 }}
{{- end }}
