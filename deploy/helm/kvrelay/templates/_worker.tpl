{{/* The flags of a role: yours, and those that the chart's other parts depend on. */}}
{{- define "kvrelay.workerArgs" -}}
{{- $ := first . }}{{ $role := last . }}{{ $v := $.Values -}}
{{- $flags := mergeOverwrite (deepCopy $v.flags) (get $v $role).flags -}}
- --model={{ $v.model.id }}
- --listen={{ $v.listenHost }}:{{ include "kvrelay.grpcPort" $role }}
- --admin={{ $v.listenHost }}:9100
- --drain-delay={{ $v.lifecycle.drainDelay }}
- --drain-timeout={{ $v.lifecycle.drainTimeout }}
{{- if eq $role "prefill" }}
# It has nothing that --admin lacks.
- --http=127.0.0.1:0
{{- else }}
- --http={{ $v.listenHost }}:8100
- --prefill={{ include "kvrelay.workers" (list $ "prefill") }}
- --peers={{ include "kvrelay.workers" (list $ "decode") }}
- --state-dir={{ ternary "/var/lib/kvrelay/sessions" "off" $v.decode.state.enabled }}
{{- if not $v.auth.allowAnonymous }}
- --api-keys-file=/etc/kvrelay/keys/api-keys
{{- end }}
{{- if $v.gateway.enabled }}
- --gateway-metrics
{{- end }}
{{- with $v.kvEvents.endpoint }}
- {{ print "--kv-events=" . | quote }}
- {{ print "--kv-events-topic=kv@$(POD_IP):8100@" (get $flags "served-model-name" | default $v.model.id) | quote }}
{{- end }}
{{- end }}
{{- if $v.prefixCache.enabled }}
- --cache-dir=/var/cache/kvrelay-prefixes
- --cache-size={{ $v.prefixCache.size }}
{{- end }}
{{- if $v.auth.allowAnonymous }}
- --allow-anonymous
{{- else }}
- --worker-key-file=/etc/kvrelay/keys/worker-keys
{{- end }}
{{- if $v.tls.secret }}
- --tls-cert=/etc/kvrelay/tls/tls.crt
- --tls-key=/etc/kvrelay/tls/tls.key
- --tls-ca=/etc/kvrelay/tls/ca.crt
- --tls-peer-name={{ include "kvrelay.host" $ }}
{{- if $v.tls.mutual }}
- --tls-client-ca=/etc/kvrelay/tls/ca.crt
{{- end }}
{{- end }}
{{- include "kvrelay.flags" $flags }}
{{- end }}

{{/* The spec of a role's pods. */}}
{{- define "kvrelay.workerPod" -}}
{{- $ := first . }}{{ $role := last . }}{{ $v := $.Values }}{{ $own := get $v $role -}}
{{ include "kvrelay.pod" $ }}
terminationGracePeriodSeconds: {{ add $v.lifecycle.drainTimeout 5 }}
{{- range $key, $value := pick $own "nodeSelector" "tolerations" "affinity" "runtimeClassName" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "kvrelay.selector" . | nindent 8 }}
# The worker downloads the model itself. A pod that waited for an init container would be in its
# peers' DNS without answering them, and none of them could give a session a name meanwhile.
containers:
  - name: {{ $role }}
    {{- include "kvrelay.container" $ | nindent 4 }}
    command: [kvrelay-{{ $role }}]
    args: {{- include "kvrelay.workerArgs" . | nindent 6 }}
    resources: {{ toJson $own.resources }}
    env:
      - {name: XDG_CACHE_HOME, value: /var/cache/kvrelay}
      {{- if $v.kvEvents.endpoint }}
      - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      {{- end }}
      {{- with $v.model.endpoint }}
      - {name: HF_ENDPOINT, value: {{ quote . }}}
      {{- end }}
      {{- with $v.model.tokenSecret }}
      - name: HF_TOKEN
        valueFrom:
          secretKeyRef: {name: {{ quote . }}, key: token}
      {{- end }}
      {{- range $v.env }}
      - {{ toJson . }}
      {{- end }}
    ports:
      - {name: grpc, containerPort: {{ include "kvrelay.grpcPort" $role }}}
      {{- if eq $role "decode" }}
      - {name: http, containerPort: 8100}
      {{- end }}
      - {name: admin, containerPort: 9100}
    startupProbe:
      httpGet: {path: /health, port: admin}
      periodSeconds: 2
      timeoutSeconds: 2
      failureThreshold: {{ div (add1 $v.lifecycle.startupTimeout) 2 }}
    readinessProbe:
      httpGet: {path: /ready, port: admin}
      {{- if eq $role "decode" }}
      # Until its peers can resolve it, they could not find the sessions that it made or took.
      initialDelaySeconds: {{ $v.lifecycle.minReady }}
      {{- end }}
      periodSeconds: 2
      timeoutSeconds: 2
      failureThreshold: 3
    livenessProbe:
      httpGet: {path: /live, port: admin}
      periodSeconds: 10
      timeoutSeconds: 5
      failureThreshold: 3
    volumeMounts:
      - {name: models, mountPath: /var/cache/kvrelay}
      - {name: tmp, mountPath: /tmp}
      {{- if eq (include "kvrelay.kind" .) "StatefulSet" }}
      - {name: state, mountPath: /var/lib/kvrelay}
      {{- end }}
      {{- if $v.prefixCache.enabled }}
      - {name: prefixes, mountPath: /var/cache/kvrelay-prefixes}
      {{- end }}
      {{- if $v.sharedMemory }}
      - {name: shm, mountPath: /dev/shm}
      {{- end }}
      {{- if $v.tls.secret }}
      - {name: tls, mountPath: /etc/kvrelay/tls, readOnly: true}
      {{- end }}
      {{- if not $v.auth.allowAnonymous }}
      - {name: keys, mountPath: /etc/kvrelay/keys, readOnly: true}
      {{- end }}
      {{- range $v.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - name: models
    {{- with $v.model.cacheClaim }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  - {name: tmp, emptyDir: {}}
  {{- if $v.prefixCache.enabled }}
  - name: prefixes
    {{- with $v.prefixCache.claim }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- end }}
  {{- with $v.sharedMemory }}
  - name: shm
    emptyDir: {medium: Memory, sizeLimit: {{ . }}}
  {{- end }}
  {{- with $v.tls.secret }}
  - name: tls
    secret: {secretName: {{ quote . }}}
  {{- end }}
  {{- with include "kvrelay.keysSecret" $ }}
  - name: keys
    secret:
      secretName: {{ quote . }}
      items:
        - {key: worker-keys, path: worker-keys}
        {{- if eq $role "decode" }}
        - {key: api-keys, path: api-keys}
        {{- end }}
  {{- end }}
  {{- range $v.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
