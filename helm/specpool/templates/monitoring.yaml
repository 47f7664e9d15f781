{{- $own := .Values.monitoring }}
{{- $it := dict "root" . "role" "monitoring" "name" (include "specpool.fullname" .) }}
{{- $metadata := include "specpool.metadata" $it | fromYaml }}
{{- if $own.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ merge (dict "labels" (deepCopy $own.podMonitor.labels)) (deepCopy $metadata) | toJson }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: specpool
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $own.podMonitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance], targetLabel: release}
{{- end }}
{{- if $own.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ merge (dict "labels" (deepCopy $own.alerts.labels)) (deepCopy $metadata) | toJson }}
spec:
  {{- $pool := printf "namespace=%q, release=%q" .Release.Namespace .Release.Name }}
  {{- $operators := include "specpool.hasOperator" . | empty | ternary 0 .Values.autoscaler.replicas | toString }}
  {{- $asleep := `(max by (namespace, release) (specpool_pool_targets{$POOL} + max_over_time(specpool_outstanding_requests{$POOL}[2m])) == 0` }}
  {{- $asleep = printf "%s and on () vector(%d) > 0)" $asleep (include "specpool.mayHaveNoTarget" . | empty | ternary 0 1) }}
  {{- .Files.Get "files/alerts.yaml" | replace "$ASLEEP" $asleep | replace "$OPERATORS" $operators | replace "$POOL" $pool | replace "$FIRST_TOKEN_S" (toString $own.alerts.firstTokenSeconds) | nindent 2 }}
{{- end }}
{{- if $own.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ merge (dict "labels" (deepCopy $own.dashboard.labels)) (deepCopy $metadata) | toJson }}
data:
  specpool.json: {{ include "specpool.dashboard" . | quote }}
{{- end }}
