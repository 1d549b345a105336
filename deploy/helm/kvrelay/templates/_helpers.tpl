{{/* A helper that differs by component takes (list $ COMPONENT). */}}

{{/* Short enough for a StatefulSet's revision label, which adds "-decode" and a hash. */}}
{{- define "kvrelay.name" -}}
{{ contains "kvrelay" .Release.Name | ternary .Release.Name (print .Release.Name "-kvrelay") | trunc 45 | trimSuffix "-" }}
{{- end }}

{{/* The one name in the certificate: that of the clients' Service. */}}
{{- define "kvrelay.host" -}}
{{ include "kvrelay.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* The gRPC addresses of a role's pods. */}}
{{- define "kvrelay.workers" -}}
{{- $ := first . }}{{ $role := last . -}}
{{ include "kvrelay.name" $ }}-{{ $role }}.{{ $.Release.Namespace }}.svc:{{ include "kvrelay.grpcPort" $role }}
{{- end }}

{{- define "kvrelay.grpcPort" }}{{ eq . "decode" | ternary 7100 7101 }}{{ end }}

{{- define "kvrelay.kind" -}}
{{- $ := first . -}}
{{ and (eq (last .) "decode") $.Values.decode.state.enabled | ternary "StatefulSet" "Deployment" }}
{{- end }}

{{/* The name of the Secret with the keys: yours, or the one of keys.yaml. Empty without keys. */}}
{{- define "kvrelay.keysSecret" -}}
{{- if not .Values.auth.allowAnonymous -}}
{{ .Values.auth.secret | default (print (include "kvrelay.name" .) "-auth") }}
{{- end }}
{{- end }}

{{/* Not empty if the gateway is GKE's own, which takes its settings from policies. */}}
{{- define "kvrelay.hasGkeGateway" -}}
{{- $isOnGke := .Capabilities.APIVersions.Has "networking.gke.io/v1/HealthCheckPolicy" }}
{{- $provider := .Values.gateway.provider | default (ternary "gke" "other" $isOnGke) }}
{{- if and .Values.gateway.enabled (eq $provider "gke") }}true{{ end }}
{{- end }}

{{/* Without a component, it selects all of the release's pods. */}}
{{- define "kvrelay.selector" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "kvrelay.metadata" -}}
{{- $ := first . -}}
name: {{ include "kvrelay.name" $ }}{{ with last . }}-{{ . }}{{ end }}
namespace: {{ $.Release.Namespace | quote }}
{{ include "kvrelay.labels" . }}
{{- end }}

{{- define "kvrelay.labels" -}}
{{- $ := first . -}}
labels:
  {{- include "kvrelay.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* What every pod's spec has. */}}
{{- define "kvrelay.pod" -}}
automountServiceAccountToken: false
# A Service's variables begin with its name, and so could pass for KVRELAY_<FLAG>.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  fsGroupChangePolicy: OnRootMismatch
  {{- range $key, $id := .Values.podSecurityContext }}
  {{ $key }}: {{ toJson $id }}
  {{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* What every container has. */}}
{{- define "kvrelay.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A map of flags as arguments. toJson keeps a million from becoming 1e+06. */}}
{{- define "kvrelay.flags" -}}
{{- range $name, $value := . }}
{{- if kindIs "string" $value }}
- {{ printf "--%s=%s" $name $value | quote }}
{{- else if not (kindIs "bool" $value) }}
- --{{ $name }}={{ toJson $value }}
{{- else if $value }}
- --{{ $name }}
{{- end }}
{{- end }}
{{- end }}

{{/* The spec of a pod that calls the workers once. Takes (list $ CONTAINER). */}}
{{- define "kvrelay.clientPod" -}}
{{- $ := first . }}{{ $tls := $.Values.tls -}}
{{ include "kvrelay.pod" $ }}
restartPolicy: Never
{{- with $.Values.decode.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
containers:
  - {{ include "kvrelay.container" $ | indent 4 | trim }}
    {{- toYaml (last .) | nindent 4 }}
    env:
      {{- with include "kvrelay.keysSecret" $ }}
      - name: KVRELAY_API_KEY
        valueFrom:
          secretKeyRef: {name: {{ quote . }}, key: client-key}
      {{- end }}
      {{- if $tls.secret }}
      - {name: KVRELAY_TLS, value: "true"}
      - {name: KVRELAY_TLS_CA, value: /etc/kvrelay/tls/ca.crt}
      - {name: KVRELAY_TLS_PEER_NAME, value: {{ include "kvrelay.host" $ }}}
      {{- if $tls.mutual }}
      - {name: KVRELAY_TLS_CERT, value: /etc/kvrelay/tls/tls.crt}
      - {name: KVRELAY_TLS_KEY, value: /etc/kvrelay/tls/tls.key}
      {{- end }}
    volumeMounts:
      - {name: tls, mountPath: /etc/kvrelay/tls, readOnly: true}
volumes:
  - name: tls
    secret:
      secretName: {{ quote $tls.secret }}
      {{- if not $tls.mutual }}
      items: [{key: ca.crt, path: ca.crt}]
      {{- end }}
      {{- end }}
{{- end }}
