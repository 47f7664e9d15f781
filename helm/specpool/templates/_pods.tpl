{{/*
Helpers that take a dict also expect "own", the role's part of the values.

`helm upgrade --reuse-values` hides the defaults that values.yaml has gained since the release was installed. So any
value that 0.1.0 lacked may be missing, and its default is repeated where it is read. A test holds the two together.
*/}}

{{/* It may also be given the chart's own "podLabels" and "podAnnotations". */}}
{{- define "specpool.podMetadata" -}}
{{- $labels := merge (dict) (.podLabels | default dict) (.own.podLabels | default dict) (.root.Values.commonLabels | default dict) -}}
labels:
  {{- merge (include "specpool.selector" . | fromYaml) $labels | toYaml | nindent 2 }}
{{- $annotations := include "specpool.meshAnnotations" . | fromYaml }}
{{- if has .role (list "draft" "gateway" "operator" "target") }}
{{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9400") }}
{{- end }}
{{- with mergeOverwrite $annotations (.podAnnotations | default dict) (.own.podAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "specpool.podSettings" -}}
enableServiceLinks: false
automountServiceAccountToken: {{ has .role (list "changeover" "operator" "secrets") }}
securityContext:
  {{- include "specpool.podSecurityContext" .root | nindent 2 }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick .own "nodeSelector" "tolerations" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" "serviceAccountName" "resourceClaims" }}
{{- if $value }}
{{ toYaml (dict $field $value) }}
{{- end }}
{{- end }}
{{- with include "specpool.affinity" . | fromYaml }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .own.initContainers }}
initContainers:
  {{- range . }}
  - {{ mergeOverwrite (dict "securityContext" (deepCopy ($.root.Values.securityContext | default dict))) . | toJson }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* OpenShift gives each namespace its own IDs, and refuses any other. IDs that are not the image's are the user's choice. */}}
{{- define "specpool.podSecurityContext" -}}
{{- $context := .Values.podSecurityContext | default dict -}}
{{- $setting := dig "openShift" "auto" .Values.AsMap | toString -}}
{{- if eq $setting "auto" | ternary (.Capabilities.APIVersions.Has "security.openshift.io/v1") (eq $setting "true") -}}
{{- range $field := list "runAsUser" "runAsGroup" "fsGroup" -}}
{{- if eq (get $context $field | int) 65532 }}{{ $context = omit $context $field }}{{ end -}}
{{- end -}}
{{- end -}}
{{- toYaml $context -}}
{{- end -}}

{{/*
Preferences only. The scheduler adds up each term for every pod that it matches, and from both pods' sides. So a node
with a target draws drafts, but its drafts do not draw a second target, and a second draft prefers another target's node.
Spread constraints would be scored apart from the drafts' affinity, and would turn off the cluster's own for zones.
*/}}
{{- define "specpool.affinity" -}}
{{- $affinity := dict -}}
{{- $node := "kubernetes.io/hostname" -}}
{{- $soft := "preferredDuringSchedulingIgnoredDuringExecution" -}}
{{- $weight := get (dict "target" 100 "gateway" 100 "operator" 100 "draft" 4) .role -}}
{{- if and $weight (not (hasKey .own "topologySpreadConstraints")) -}}
{{- $peers := dict "matchLabels" (include "specpool.selector" . | fromYaml) -}}
{{- $term := dict "weight" $weight "podAffinityTerm" (dict "labelSelector" $peers "topologyKey" $node) -}}
{{- $_ := set $affinity "podAntiAffinity" (dict $soft (list $term)) -}}
{{- end -}}
{{- if eq .role "draft" -}}
{{- $targets := dict "matchLabels" (include "specpool.selector" (dict "root" .root "role" "target") | fromYaml) -}}
{{- $terms := list -}}
{{- range $key, $weight := dict $node 10 "topology.kubernetes.io/zone" 5 -}}
{{- $terms = append $terms (dict "weight" $weight "podAffinityTerm" (dict "labelSelector" $targets "topologyKey" $key)) -}}
{{- end -}}
{{- $_ := set $affinity "podAffinity" (dict $soft $terms) -}}
{{- end -}}
{{- range $kind, $rules := .own.affinity }}{{ $_ := set $affinity $kind $rules }}{{ end -}}
{{- toYaml $affinity -}}
{{- end -}}

{{/* The "own" of a Job, as JSON. The gateways' nodes have their image already. */}}
{{- define "specpool.jobSettings" -}}
{{- $own := pick .Values.gateway "image" "nodeSelector" "tolerations" -}}
{{- $_ := set $own "resources" (dict "requests" (dict "cpu" "10m" "memory" "128Mi")) -}}
{{- range $name, $value := .Values.jobs }}{{ if or $value (has $name (list "nodeSelector" "tolerations")) }}{{ $_ := set $own $name $value }}{{ end }}{{ end -}}
{{- toJson $own -}}
{{- end -}}

{{/* Of a Job that Helm runs at "events". */}}
{{- define "specpool.hookAnnotations" -}}
{{- $hook := dict "helm.sh/hook" .events "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
{{- $_ := set $hook "helm.sh/hook-output-log-policy" "hook-succeeded,hook-failed" -}}
{{- merge (dict) (.own.annotations | default dict) $hook | toYaml -}}
{{- end -}}

{{- define "specpool.container" -}}
{{- $image := .root.Values.image -}}
name: {{ .role }}
image: {{ .own.image | default (printf "%s:%s" $image.repository ($image.tag | default .root.Chart.AppVersion)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- toYaml .root.Values.securityContext | nindent 2 }}
{{- end -}}

{{/* Kubernetes would expand $(NAME) in a flag or a variable. */}}
{{- define "specpool.literal" -}}
{{- . | replace "$" "$$" | toJson -}}
{{- end -}}

{{/* The role's own variables replace the chart's, which are in "env" as YAML. */}}
{{- define "specpool.env" -}}
{{- $own := .own.env | default list -}}
{{- $names := list -}}
{{- range $own }}{{ $names = append $names .name }}{{ end -}}
{{- $kept := list -}}
{{- range fromYamlArray .env }}{{ if not (has .name $names) }}{{ $kept = append $kept . }}{{ end }}{{ end -}}
env:
  {{- concat $kept $own | toYaml | nindent 2 }}
{{- with .own.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "specpool.processEnv" -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
{{- $tracing := .Values.monitoring.tracing }}
{{- if $tracing.endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ include "specpool.literal" $tracing.endpoint }}}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ quote $tracing.protocol }}}
- {name: OTEL_RESOURCE_ATTRIBUTES, value: "k8s.namespace.name={{ .Release.Namespace }},k8s.pod.name=$(POD_NAME)"}
{{- end }}
{{- end -}}

{{/* For requests. The operator traces every decision. */}}
{{- define "specpool.samplerEnv" -}}
{{- if .Values.monitoring.tracing.endpoint }}
- {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
- {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote .Values.monitoring.tracing.ratio }}}
{{- end }}
{{- end -}}

{{- define "specpool.telemetryFlags" -}}
- --metrics-port=9400
- --log-format={{ .Values.monitoring.logs.format }}
- --log-level={{ .Values.monitoring.logs.level }}
{{- end -}}

{{/* It may also be given "readiness", the request for that probe. */}}
{{- define "specpool.probes" -}}
startupProbe:
  httpGet: {path: /startupz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add (.own.loadSeconds | default 120) 1) 2 }}
readinessProbe:
  httpGet: {{ .readiness | default (dict "path" "/readyz" "port" "metrics") | toJson }}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /livez, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end -}}

{{/* For a pod's template, as YAML. */}}
{{- define "specpool.podHash" -}}
{{- fromYaml . | toJson | sha256sum | trunc 16 -}}
{{- end -}}

{{/*
Replicas that something else sets are left out, so that an upgrade leaves them alone. But dropping the field would
reset them to 1, so a Deployment that Helm has ever sized goes on with its live count. Expects "replicas", or null.
It may also be given the "pod", whose hash tells the next upgrade whether that needs a dry run.
*/}}
{{- define "specpool.deploymentHead" -}}
{{- $replicas := .replicas -}}
{{- if kindIs "invalid" $replicas -}}
{{- $live := lookup "apps/v1" "Deployment" .root.Release.Namespace (include "specpool.name" .) -}}
{{- if dig "metadata" "annotations" "specpool.io/sized-by-helm" "" $live }}{{ $replicas = $live.spec.replicas }}{{ end -}}
{{- end -}}
{{- $sized := not (kindIs "invalid" $replicas) -}}
{{- $annotations := $sized | ternary (dict "specpool.io/sized-by-helm" "true") dict -}}
{{- with .pod }}{{ $_ := set $annotations "specpool.io/pod-hash" (include "specpool.podHash" .) }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "specpool.metadata" (dict "root" .root "role" .role "annotations" $annotations) | nindent 2 }}
spec:
  {{- if $sized }}
  replicas: {{ int $replicas }}
  {{- end }}
  {{- $deadline := add 600 (.own.loadSeconds | default 0) (.own.drainSeconds | default 0) (.minReadySeconds | default 0) }}
  {{- if has .role (list "draft" "gateway") }}{{ $deadline = add $deadline (include "specpool.rolloutSeconds" .root) }}{{ end }}
  progressDeadlineSeconds: {{ min $deadline 2147483647 }}
  {{- with .minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "specpool.selector" . | nindent 6 }}
{{- end -}}
