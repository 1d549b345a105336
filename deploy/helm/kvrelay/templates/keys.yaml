{{- if not (or .Values.auth.secret .Values.auth.allowAnonymous) }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "kvrelay.keysSecret" $) }}
{{- /* With a cluster even an empty list has fields. Under `helm template` every lookup is empty. */}}
{{- $seesCluster := or $existing (lookup "v1" "Secret" .Release.Namespace "") }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrelay.metadata" (list $ "auth") | nindent 2 }}
  annotations:
    # Like the state volumes, the keys outlive the release, and a new one of its name takes them up.
    helm.sh/resource-policy: keep
{{- if or (not $seesCluster) $existing.immutable }}
# Without the cluster each rendering has new keys, which must not replace those that clients hold.
# If applying this fails as immutable, put keys in a Secret of your own and set auth.secret.
immutable: true
{{- end }}
{{- if $existing }}
data: {{ toJson $existing.data }}
{{- else }}
{{- $key := randAlphaNum 40 }}
data:
  # With the owner "-", a new key reaches the sessions of the last one, and those made without keys.
  api-keys: {{ printf "%s -\n" $key | b64enc }}
  client-key: {{ b64enc $key }}
  worker-keys: {{ printf "%s\n" (randAlphaNum 40) | b64enc }}
{{- end }}
{{- end }}
