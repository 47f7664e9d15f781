{{/* How many targets a release can have, and what follows from that. */}}

{{/* What one pod of "role" counts against the autoscaler's budget. */}}
{{- define "specpool.costWeight" -}}
{{- mulf (get .root.Values.autoscaler .role).costWeight ((get .root.Values .role).tensorParallel | default 1) -}}
{{- end -}}

{{/* At least 1. The bounds of an HPA are not known, so the autoscaler's stand in for them. */}}
{{- define "specpool.mostTargets" -}}
{{- $own := .Values.autoscaler -}}
{{- if include "specpool.isAutoscaled" . -}}
{{- $drafts := empty .Values.draft.model | ternary 0 $own.draft.minReplicas -}}
{{- $room := subf $own.budget (mulf $drafts $own.draft.costWeight) -}}
{{- $fit := divf $room (include "specpool.costWeight" (dict "root" . "role" "target")) | floor -}}
{{- max 1 (min $own.target.maxReplicas $fit) -}}
{{- else -}}
{{- .Values.target.replicas | default $own.target.maxReplicas | int -}}
{{- end -}}
{{- end -}}

{{/* The autoscaler's. It keeps as many as the gateways await, or one that starts later would never be ready. */}}
{{- define "specpool.leastTargets" -}}
{{- max .Values.autoscaler.target.minReplicas ((include "specpool.changeover" . | fromYaml).awaited | default 0) -}}
{{- end -}}

{{- define "specpool.operatorScalesToZero" -}}
{{- if and (include "specpool.isAutoscaled" .) (eq (include "specpool.leastTargets" .) "0") }}true{{ end -}}
{{- end -}}

{{/* Empty if a pool without a target is always a fault. */}}
{{- define "specpool.mayHaveNoTarget" -}}
{{- $isSetToZero := and (not (include "specpool.isAutoscaled" .)) (eq (toString .Values.target.replicas) "0") -}}
{{- $isByHand := has "--ready-without-targets" (.Values.gateway.args | default list) -}}
{{- if or (include "specpool.operatorScalesToZero" .) $isSetToZero $isByHand }}true{{ end -}}
{{- end -}}

{{/* To replace every target, one at a time. A new pool's gateways and drafts can be unready for all of it. */}}
{{- define "specpool.rolloutSeconds" -}}
{{- mul (include "specpool.mostTargets" .) (add .Values.target.loadSeconds .Values.target.drainSeconds) -}}
{{- end -}}
