{{/*
Stops an upgrade that would lose sessions. Decode workers without a state volume can only hand
theirs to their successors, which fails if those are another workload or differ in having keys.
*/}}
{{- define "kvrelay.refuseLosingSessions" -}}
{{- $name := print (include "kvrelay.name" .) "-decode" }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace $name }}
{{- $hasKeys := contains "--api-keys-file" (toJson .spec.template.spec.containers) }}
{{- $getsKeys := not $.Values.auth.allowAnonymous }}
{{- if or $.Values.decode.state.enabled (ne $hasKeys $getsKeys) }}
{{- fail (print
  "the decode workers hold their sessions in memory, and this upgrade would lose them. "
  "Save those that you need with `kvrelay session export`, run `kubectl delete deployment -n "
  $.Release.Namespace " " $name "`, upgrade, and import them. To go on as before instead, set "
  "decode.state.enabled=false,auth.allowAnonymous=" (not $hasKeys)) }}
{{- end }}
{{- end }}
{{- end }}
