{{/*
Members pace a rollout to a new pool by themselves, but release 0.1.0's gateways take no part, and can use only their own
targets. So while they run, the targets' rollout is held before the last old one goes, and a Job then releases it.
*/}}

{{/* The label that every later gateway has. */}}
{{- define "specpool.selfPaced" -}}specpool.io/self-paced{{- end -}}

{{/*
As YAML, and empty unless gateways of 0.1.0 are running. It is looked up once, so that all templates agree.

first           Which new pods come first: "targets" if one can start while an old one serves, and otherwise "gateways".
awaited         If targets do: how many must have loaded before the new gateways take over.
maxUnavailable  For the targets, if the values' own would leave all requests to too few.
*/}}
{{- define "specpool.changeover" -}}
{{- if not (hasKey . "changeover") }}{{ $_ := set . "changeover" (include "specpool.lookUpChangeover" .) }}{{ end -}}
{{- .changeover -}}
{{- end -}}

{{- define "specpool.lookUpChangeover" -}}
{{- $targets := lookup "apps/v1" "Deployment" .Release.Namespace (include "specpool.name" (dict "root" . "role" "target")) -}}
{{- $selector := include "specpool.selector" (dict "root" . "role" "gateway") | fromYaml -}}
{{- $hasOldGateways := false -}}
{{- if $targets -}}
{{- range (lookup "v1" "Pod" .Release.Namespace "").items -}}
{{- $labels := .metadata.labels | default dict -}}
{{- $isGateway := deepEqual $selector (pick $labels "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component") -}}
{{- $hasEnded := has .status.phase (list "Succeeded" "Failed") -}}
{{- if and $isGateway (not $hasEnded) (not (hasKey $labels (include "specpool.selfPaced" $))) -}}
{{- $hasOldGateways = true -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if $hasOldGateways -}}
{{- $replicas := int $targets.spec.replicas -}}
{{- if not (include "specpool.isAutoscaled" .) }}{{ $replicas = int (.Values.target.replicas | default $replicas) }}{{ end -}}
{{- /* As Kubernetes does: a share rounds down, and a rollout that could not move at all may remove one pod. */ -}}
{{- $step := .Values.target.rollingUpdate -}}
{{- $removed := toString $step.maxUnavailable | trimSuffix "%" | int -}}
{{- if kindIs "string" $step.maxUnavailable }}{{ $removed = div (mul $removed $replicas) 100 }}{{ end -}}
{{- if not (toString $step.maxSurge | trimSuffix "%" | int) }}{{ $removed = max $removed 1 }}{{ end -}}
{{- if ge (int $removed) $replicas -}}
first: gateways
{{- else if lt $replicas 4 -}}
{first: targets, awaited: 1}
{{- else -}}
{{- /* A surge is not awaited, since its pods may find no device. */ -}}
{{- $removed = max $removed (div $replicas 2) -}}
{first: targets, awaited: {{ min $removed (include "specpool.mostTargets" .) }}, maxUnavailable: {{ $removed }}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Longer than any changeover. A target that is not yet "available" serves, but lets no further old one go. */}}
{{- define "specpool.holdSeconds" -}}604800{{- end -}}
