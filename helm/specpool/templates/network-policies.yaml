{{/* The release's pods that have any of "roles". */}}
{{- define "specpool.peers" -}}
podSelector:
  matchLabels:
    app.kubernetes.io/name: specpool
    app.kubernetes.io/instance: {{ quote .root.Release.Name }}
  matchExpressions:
    - {key: app.kubernetes.io/component, operator: In, values: {{ toJson .roles }}}
{{- end -}}

{{/* For a list of numbers. */}}
{{- define "specpool.ports" -}}
[{{ range $index, $port := . }}{{ if $index }}, {{ end }}{port: {{ $port }}}{{ end }}]
{{- end -}}

{{- $policy := .Values.networkPolicy }}
{{- $mesh := include "specpool.mesh" . | fromYaml }}
{{- $tunnel := $mesh.tunnelPorts | default list }}
{{- if $policy.enabled }}
{{- $roles := append (include "specpool.workerRoles" . | splitList " ") "gateway" }}
{{- if include "specpool.hasOperator" . }}{{ $roles = append $roles "operator" }}{{ end }}
{{- if not .Values.redis.external.host }}{{ $roles = append $roles "redis" }}{{ end }}
{{- range $role := $roles }}
{{- $it := dict "root" $ "role" $role }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "specpool.selector" $it | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $role "redis" }}
    - ports: {{ include "specpool.ports" (prepend $tunnel 6379) }}
      from:
        - {{ include "specpool.peers" (dict "root" $ "roles" (list "gateway" "draft" "target")) | indent 10 | trim }}
    {{- else }}
    {{- /* A tunnel leads to every port, so it is not opened to anyone for the sake of metrics. */}}
    {{- $scraped := concat (list 9400) ($mesh.metricsPorts | default list) (empty $policy.metricsFrom | ternary list $tunnel) }}
    - ports: {{ include "specpool.ports" $scraped }}
      {{- with $policy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- if eq $role "gateway" }}
    - ports: {{ include "specpool.ports" (concat (list 8000 50051) $tunnel) }}
      {{- with $policy.clientsFrom }}
      from:
        - {{ include "specpool.peers" (dict "root" $ "roles" (list "operator" "test")) | indent 10 | trim }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: {{ include "specpool.ports" (prepend $tunnel 50052) }}
      from:
        - {{ include "specpool.peers" (dict "root" $ "roles" (list "gateway")) | indent 10 | trim }}
    {{- end }}
    {{- if has $role (list "draft" "target") }}
    # NCCL and Gloo pick their own ports.
    - ports: [{protocol: TCP}]
      from:
        - {{ include "specpool.peers" (dict "root" $ "roles" (list $role)) | indent 10 | trim }}
    - ports: {{ include "specpool.ports" (prepend $tunnel 50052) }}
      from:
        {{- $callers := eq $role "target" | ternary (list "gateway" "test") (list "gateway" "target") }}
        - {{ include "specpool.peers" (dict "root" $ "roles" $callers) | indent 10 | trim }}
    {{- end }}
    {{- if and $mesh.probesFrom (ne $role "redis") }}
    - ports: {{ include "specpool.ports" (eq $role "gateway" | ternary (list 8000 9400) (list 9400)) }}
      from:
        {{- range $mesh.probesFrom }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    {{- end }}
{{- end }}
{{- end }}
