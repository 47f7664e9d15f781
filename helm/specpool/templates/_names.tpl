{{/* Helpers that take a dict expect "root", the chart's context, and "role", such as "target". */}}

{{/* Short enough for every suffix, and for a StatefulSet's labels. A hash keeps long names apart. */}}
{{- define "specpool.fullname" -}}
{{- $name := .Values.fullnameOverride | default (contains "specpool" .Release.Name | ternary .Release.Name (printf "%s-specpool" .Release.Name)) -}}
{{- if or (gt (len $name) 44) (not (regexMatch "^[a-z][a-z0-9-]*$" $name)) -}}
{{- printf "sp-%s-%s" ($name | replace "." "-" | trunc 32 | trimSuffix "-") (sha256sum $name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "specpool.name" -}}
{{- printf "%s-%s" (include "specpool.fullname" .root) .role -}}
{{- end -}}

{{- define "specpool.selector" -}}
app.kubernetes.io/name: specpool
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end -}}

{{/* It may also be given a "name", "labels" and "annotations". */}}
{{- define "specpool.metadata" -}}
name: {{ .name | default (include "specpool.name" .) | quote }}
namespace: {{ .root.Release.Namespace | quote }}
{{- $labels := include "specpool.selector" . | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/version" .root.Chart.AppVersion }}
{{- $_ := set $labels "app.kubernetes.io/managed-by" .root.Release.Service }}
{{- $_ := set $labels "helm.sh/chart" (printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_") }}
labels:
  {{- merge $labels (.labels | default dict) (.root.Values.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "specpool.gatewayAddress" -}}
{{- if include "specpool.gatewayHasTls" . }}grpcs://{{ end -}}
{{- printf "%s.%s.svc:%d" (include "specpool.fullname" .) .Release.Namespace (int .Values.gateway.service.grpcPort) -}}
{{- end -}}

{{- define "specpool.workerRoles" -}}
target{{ if .Values.draft.model }} draft{{ end }}
{{- end -}}

{{/*
A cluster that lacks the CRD, as after `helm install --skip-crds`, gets no operator. But whoever renders the chart to
apply it later may apply the CRD too. `helm template` knows no kinds, and Argo CD, which does, can look nothing up.
*/}}
{{- define "specpool.hasOperator" -}}
{{- if .Values.autoscaler.enabled -}}
{{- $known := .Capabilities.APIVersions -}}
{{- $isUnlisted := and ($known.Has "apps/v1/Deployment") (not ($known.Has "specpool.io/v1alpha1")) -}}
{{- if and $isUnlisted (lookup "v1" "ServiceAccount" .Release.Namespace "") -}}
{{- include "specpool needs its CRD: have crds/ applied, or set autoscaler.enabled=false" . -}}
{{- else -}}
true
{{- end -}}
{{- end -}}
{{- end -}}

{{/*
A CRD that Helm has only just made may not be among the capabilities yet. If the user may not read CRDs, this fails, and
the template's name is the only part of that error which the chart can write.
*/}}
{{- define "specpool needs its CRD: have crds/ applied, or set autoscaler.enabled=false" -}}
{{- if lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "speculativeautoscalers.specpool.io" }}true{{ end -}}
{{- end -}}

{{- define "specpool.isAutoscaled" -}}
{{- if and (include "specpool.hasOperator" .) (eq .Values.autoscaler.mode "Auto") }}true{{ end -}}
{{- end -}}
