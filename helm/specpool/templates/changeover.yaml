{{- /* See _changeover.tpl. The Job is no hook, since Helm would give up on it while the new targets load. */}}
{{- if include "specpool.changeover" . }}
{{- $it := dict "root" . "role" "changeover" "own" (include "specpool.jobSettings" . | fromJson) }}
{{- $name := include "specpool.name" (dict "root" . "role" "change") }}
{{- $_ := set $it "name" $name }}
{{- $targets := include "specpool.name" (dict "root" . "role" "target") }}
{{- $old := list (print "!" (include "specpool.selfPaced" .)) }}
{{- range $label, $value := include "specpool.selector" (dict "root" . "role" "gateway") | fromYaml }}
{{- $old = append $old (printf "%s=%s" $label $value) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $targets }}], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "specpool.metadata" (dict "root" . "role" "changeover" "name" (printf "%s-%d" $name .Release.Revision) "annotations" $it.own.annotations) | nindent 2 }}
spec:
  backoffLimit: 1000  # no new target may start until it has succeeded
  template:
    metadata:
      {{- include "specpool.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "specpool.podSettings" $it | nindent 6 }}
      serviceAccountName: {{ $name }}
      restartPolicy: OnFailure
      containers:
        - {{ include "specpool.container" $it | indent 10 | trim }}
          command: [tini, --, python, -m, specpool_operator.changeover]
          args: {{ list $targets (join "," $old) | toJson }}
          resources: {{ toJson $it.own.resources }}
{{- end }}
