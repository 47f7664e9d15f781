{{- $learning := .Values.learning | default dict }}
{{- if $learning.enabled }}
{{- if not .Values.draft.model }}{{ fail "learning.enabled needs draft.model" }}{{ end }}
{{- if or .Values.draft.head (has .Values.draft.model (list "mtp" "self")) }}{{ fail "learning.enabled needs a draft model, and not a head or self" }}{{ end }}
{{- if and (include "specpool.isAutoscaled" .) (not (.Values.target.localDraft).enabled) (not .Values.autoscaler.draft.minReplicas) }}
{{- fail "learning.enabled needs autoscaler.draft.minReplicas of 1 or more, or an idle pool would have no draft to train" }}
{{- end }}
{{- if not $learning.volume }}{{ fail "learning.enabled needs learning.volume, so that versions outlive their pods" }}{{ end }}
{{- end }}
{{- range $role := include "specpool.workerRoles" . | splitList " " }}
{{- $own := get $.Values $role }}
{{- $it := dict "root" $ "role" $role "own" $own }}
{{- $_ := set $it "pod" (include "specpool.workerPod" $it) }}
{{- if not (include "specpool.isAutoscaled" $) }}{{ $_ := set $it "replicas" $own.replicas }}{{ end }}
{{- $changeover := eq $role "target" | ternary (include "specpool.changeover" $ | fromYaml) dict }}
{{- $first := toString $changeover.first }}
{{- if eq $first "targets" }}{{ $_ := set $it "minReadySeconds" (include "specpool.holdSeconds" $) }}{{ end }}
---
{{ include "specpool.deploymentHead" $it }}
  {{- if eq $first "gateways" }}
  paused: true
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ merge (pick $changeover "maxUnavailable") $own.rollingUpdate | toJson }}
  template:
    {{- $it.pod | nindent 4 }}
{{- end }}
