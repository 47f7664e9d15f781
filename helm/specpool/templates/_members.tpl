{{/* What gateways and workers share: the pool and its Redis. _weights.tpl has the models' files. */}}

{{/*
Targets with different weights cannot share a pool, so an upgrade to another model starts a new one. The two find each
other by their service, and share its requests until the old one has gone.
*/}}
{{- define "specpool.poolFlags" -}}
- --pool={{ include "specpool.service" . }}.{{ list .Values.target.model .Values.models.version | toJson | sha256sum | trunc 8 }}
- --grpc-port=50051
- --stream-port=50052
{{ include "specpool.telemetryFlags" . }}
{{- end -}}

{{- define "specpool.service" -}}
{{ .Release.Namespace }}.{{ include "specpool.fullname" . }}
{{- end -}}

{{- define "specpool.targetFlags" -}}
{{- $model := required "set target.model to a hub name, to s3://BUCKET/PREFIX, or to a folder under /models" .Values.target.model -}}
- {{ include "specpool.literal" (printf "--model=%s" $model) }}
{{- with .Values.target.servedName }}
- {{ include "specpool.literal" (printf "--served-model-name=%s" .) }}
{{- end }}
{{- end -}}

{{- define "specpool.redisPassword" -}}
{{- $secret := .Values.redis.passwordSecret -}}
{{- if or $secret.name (not .Values.redis.external.host) -}}
- name: SPECPOOL_REDIS_PASSWORD
  valueFrom:
    secretKeyRef:
      name: {{ $secret.name | default (include "specpool.name" (dict "root" . "role" "redis")) | quote }}
      key: {{ $secret.key | quote }}
{{- end -}}
{{- end -}}

{{/* The Secret's entry with the authority of Redis's certificate, as JSON. Empty for public ones, and without TLS. */}}
{{- define "specpool.redisAuthority" -}}
{{- $redis := .Values.redis -}}
{{- if $redis.external.host -}}
{{- if and $redis.external.tls $redis.external.caSecret.name }}{{ toJson $redis.external.caSecret }}{{ end -}}
{{- else if ($redis.tls).secretName -}}
{{- dict "name" $redis.tls.secretName "key" ($redis.tls.caKey | default "ca.crt") | toJson -}}
{{- end -}}
{{- end -}}

{{- define "specpool.redisUrl" -}}
{{- $outside := .Values.redis.external -}}
{{- if not $outside.host -}}
redis{{ if (.Values.redis.tls).secretName }}s{{ end }}://{{ include "specpool.name" (dict "root" . "role" "redis") }}:6379
{{- else -}}
{{- $isSingle := eq $outside.kind "single" -}}
{{- if and $isSingle $outside.moreHosts }}{{ fail "redis.external.moreHosts needs the kind sentinel or cluster" }}{{ end -}}
{{ $outside.tls | ternary "rediss" "redis" }}{{ if not $isSingle }}+{{ $outside.kind }}{{ end }}://
{{- with $outside.username }}{{ urlquery . | replace "+" "%20" }}@{{ end }}{{ $outside.host }}:{{ int $outside.port }}
{{- range $outside.moreHosts }},{{ . }}:{{ int $outside.port }}{{ end }}
{{- if eq $outside.kind "sentinel" }}/{{ urlquery $outside.sentinel.service | replace "+" "%20" }}{{ end }}
{{- end -}}
{{- $query := list -}}
{{- if include "specpool.redisAuthority" . }}{{ $query = list "ssl_ca_certs=/etc/redis-ca/ca.crt" }}{{ end -}}
{{- if .Values.redis.clientCertSecret -}}
{{- $query = concat $query (list "ssl_certfile=/etc/redis-client/tls.crt" "ssl_keyfile=/etc/redis-client/tls.key") -}}
{{- end -}}
{{- with $query }}?{{ join "&" . }}{{ end -}}
{{- end -}}

{{- define "specpool.memberEnv" -}}
{{ include "specpool.processEnv" . }}
{{- include "specpool.samplerEnv" . }}
- name: SPECPOOL_POOL_SECRET
  valueFrom: {{ include "specpool.poolSecret" . }}
{{- with .Values.redis.external.sentinel.passwordSecret }}
{{- if .name }}
- name: SPECPOOL_SENTINEL_PASSWORD
  valueFrom: {secretKeyRef: {{ toJson . }}}
{{- end }}
{{- end }}
- name: SPECPOOL_REDIS_URL
  value: {{ include "specpool.redisUrl" . | quote }}
{{ include "specpool.redisPassword" . }}
{{- include "specpool.weightsEnv" . }}
{{- end -}}

{{- define "specpool.memberMounts" -}}
{{ include "specpool.weightsMounts" . }}
{{- if include "specpool.redisAuthority" .root }}
- {name: redis-ca, mountPath: /etc/redis-ca, readOnly: true}
{{- end }}
{{- if .root.Values.redis.clientCertSecret }}
- {name: redis-client, mountPath: /etc/redis-client, readOnly: true}
{{- end }}
{{- end -}}

{{/* Of Redis's own Secret they get only the authority. */}}
{{- define "specpool.memberVolumes" -}}
{{ include "specpool.weightsVolumes" . }}
{{- with include "specpool.redisAuthority" .root }}
{{- $entry := fromJson . }}
- name: redis-ca
  secret:
    secretName: {{ quote $entry.name }}
    items: [{key: {{ quote $entry.key }}, path: ca.crt}]
{{- end }}
{{- with .root.Values.redis.clientCertSecret }}
- {name: redis-client, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end -}}
