{{/* Credentials and certificates. Helpers that return lists return them as JSON. */}}

{{- define "specpool.poolSecret" -}}
{{- $name := .Values.poolSecret.name | default (include "specpool.name" (dict "root" . "role" "pool")) -}}
{{- dict "secretKeyRef" (dict "name" $name "key" .Values.poolSecret.key) | toJson -}}
{{- end -}}

{{/* The entry of each Secret that the values do not name, by the end of its name, as JSON. */}}
{{- define "specpool.madeSecrets" -}}
{{- $wanted := dict }}
{{- if not .Values.poolSecret.name }}{{ $_ := set $wanted "pool" .Values.poolSecret.key }}{{ end }}
{{- if not (or .Values.redis.external.host .Values.redis.passwordSecret.name) }}{{ $_ := set $wanted "redis" .Values.redis.passwordSecret.key }}{{ end }}
{{- if not (or .Values.gateway.apiKeysSecret .Values.gateway.allowAnonymous) }}{{ $_ := set $wanted "api-keys" "default" }}{{ end }}
{{- toJson $wanted -}}
{{- end -}}

{{/* Empty if anyone may call. */}}
{{- define "specpool.apiKeysSecret" -}}
{{- $own := .Values.gateway -}}
{{- if not $own.allowAnonymous -}}
{{- $own.apiKeysSecret | default (include "specpool.name" (dict "root" . "role" "api-keys")) -}}
{{- else if $own.apiKeysSecret -}}
{{- fail "gateway.allowAnonymous would let in callers without a key of gateway.apiKeysSecret; set one of them" -}}
{{- end -}}
{{- end -}}

{{/* Its files may also come from a volume of the user's. */}}
{{- define "specpool.gatewayHasTls" -}}
{{- if or .Values.gateway.tls.secretName (contains "\"--tls-cert" (toJson .Values.gateway.args)) }}true{{ end -}}
{{- end -}}

{{/* For the release's own callers of the gateways, which derive an API key from the pool's secret. */}}
{{- define "specpool.callerEnv" -}}
{{- $tls := .Values.gateway.tls -}}
{{- "\n" -}}
- name: SPECPOOL_POOL_SECRET
  valueFrom: {{ include "specpool.poolSecret" . }}
{{- if and $tls.secretName $tls.caKey }}
- {name: SPECPOOL_CA_FILE, value: /etc/gateway-ca/ca.crt}
{{- end }}
{{- if and (include "specpool.gatewayHasTls" .) $tls.serverName }}
- {name: SPECPOOL_SERVER_NAME, value: {{ include "specpool.literal" $tls.serverName }}}
{{- end }}
{{- end -}}

{{- define "specpool.callerMounts" -}}
{{- $tls := .Values.gateway.tls -}}
[{{ if and $tls.secretName $tls.caKey }}{"name": "gateway-ca", "mountPath": "/etc/gateway-ca", "readOnly": true}{{ end }}]
{{- end -}}

{{/* Only the authority: the private key stays with the gateways. */}}
{{- define "specpool.callerVolumes" -}}
{{- $tls := .Values.gateway.tls -}}
{{- $source := dict "secretName" $tls.secretName "items" (list (dict "key" $tls.caKey "path" "ca.crt")) -}}
[{{ if and $tls.secretName $tls.caKey }}{{ dict "name" "gateway-ca" "secret" $source | toJson }}{{ end }}]
{{- end -}}
