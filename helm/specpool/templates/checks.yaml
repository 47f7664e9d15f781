{{- /* This makes no object. It refuses what would otherwise fail half-way through an upgrade, or without naming its field. */}}

{{- $quantities := dict "target.sharedMemory" .Values.target.sharedMemory "draft.sharedMemory" .Values.draft.sharedMemory }}
{{- range $name, $amount := .Values.nccl.rdma.resources }}{{ $_ := set $quantities (printf "nccl.rdma.resources.%s" $name) $amount }}{{ end }}
{{- $parts := pick .Values.AsMap "target" "draft" "gateway" "autoscaler" "redis" "jobs" "dryRun" }}
{{- range $part, $own := set $parts "models.prefetch" .Values.models.prefetch }}
{{- range $kind, $amounts := pick (($own).resources | default dict) "requests" "limits" }}
{{- range $name, $amount := $amounts }}{{ $_ := set $quantities (printf "%s.resources.%s.%s" $part $kind $name) $amount }}{{ end }}
{{- end }}
{{- end }}
{{- range $field, $amount := $quantities }}
{{- if not (regexMatch "^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]+|[KMGTPE]i|[numkMGTPE])?$" (toString $amount | trim)) }}
{{- fail (printf "%s must be a quantity such as 500m, 4 or 32Gi, and not %q" $field (toString $amount)) }}
{{- end }}
{{- end }}

{{- if and .Values.autoscaler.sharedBudget (not (include "specpool.hasOperator" .)) }}
{{- fail "autoscaler.sharedBudget needs the operator: set autoscaler.enabled=true, and have the chart's crds/ applied" }}
{{- end }}

{{- $redis := .Values.redis }}
{{- if and $redis.external.host ($redis.tls).secretName }}
{{- fail "redis.tls is for the chart's own Redis; with redis.external.host, set redis.external.tls and caSecret" }}
{{- end }}
{{- if and $redis.clientCertSecret (not (hasPrefix "rediss" (include "specpool.redisUrl" .))) }}
{{- fail "redis.clientCertSecret needs TLS: set redis.tls.secretName, or redis.external.tls" }}
{{- end }}

{{- range $label, $_ := include "specpool.selector" (dict "root" . "role" "any") | fromYaml }}
{{- if hasKey ($.Values.commonLabels | default dict) $label }}
{{- fail (printf "commonLabels cannot set %s, by which the chart selects its pods" $label) }}
{{- end }}
{{- end }}
