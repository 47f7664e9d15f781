{{- $own := .Values.autoscaler }}
{{- if include "specpool.hasOperator" . }}
apiVersion: specpool.io/v1alpha1
kind: SpeculativeAutoscaler
metadata:
  {{- include "specpool.metadata" (dict "root" . "role" "operator" "name" (include "specpool.fullname" .)) | nindent 2 }}
spec:
  gatewayAddress: {{ include "specpool.gatewayAddress" . | quote }}
  {{- pick $own "mode" "budget" "stabilization" "metricsWindow" | toYaml | nindent 2 }}
  {{- /* Only if they are set, since Helm does not upgrade a CRD, and that of 0.1.0 lacks them. */}}
  {{- if ne ($own.schedulingTimeout | default "5m") "5m" }}
  schedulingTimeout: {{ quote $own.schedulingTimeout }}
  {{- end }}
  {{- with $own.sharedBudget }}
  sharedBudget: {{ quote . }}
  {{- end }}
  {{- $objectives := dict }}
  {{- range $name, $limit := $own.objectives }}{{ if $limit }}{{ $_ := set $objectives $name $limit }}{{ end }}{{ end }}
  objectives: {{ toJson $objectives }}
  {{- range $role := include "specpool.workerRoles" . | splitList " " }}
  {{ $role }}:
    deployment: {{ include "specpool.name" (dict "root" $ "role" $role) }}
    minReplicas: {{ eq $role "target" | ternary (include "specpool.leastTargets" $) $own.draft.minReplicas | int }}
    maxReplicas: {{ int (get $own $role).maxReplicas }}
    costWeight: {{ include "specpool.costWeight" (dict "root" $ "role" $role) }}
  {{- end }}
{{- end }}
