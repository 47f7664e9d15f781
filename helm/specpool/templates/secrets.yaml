{{- /*
A Job makes the Secrets that the values do not name. A template cannot: without a cluster, as under Argo CD, it would
give new ones at every render. The Job is no hook, since Helm would wait for its image and would never uninstall it.
*/}}
{{- $wanted := include "specpool.madeSecrets" . | fromJson }}
{{- $names := list }}
{{- $entries := list }}
{{- range $role, $key := $wanted }}
{{- $it := dict "root" $ "role" $role }}
{{- $name := include "specpool.name" $it }}
{{- $names = append $names $name }}
{{- $entries = append $entries (printf "%s/%s" $name $key) }}
{{- /* Helm would delete a Secret of its own that left the manifest, and running pods would be locked out. */}}
{{- $live := lookup "v1" "Secret" $.Release.Namespace $name }}
{{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live) $.Release.Name }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
data: {{ toJson $live.data }}
{{- end }}
{{- end }}

{{- define "specpool.secretsPod" -}}
metadata:
  {{- include "specpool.podMetadata" . | nindent 2 }}
spec:
  {{- include "specpool.podSettings" . | nindent 2 }}
  serviceAccountName: {{ include "specpool.name" . }}
  restartPolicy: Never
  containers:
    - {{ include "specpool.container" . | indent 6 | trim }}
      command: [tini, --, python, -m, specpool_operator.secret_maker]
      args: {{ prepend .entries (include "specpool.name" .) | toJson }}
      resources: {{ toJson .own.resources }}
{{- end }}

{{- $it := dict "root" . "role" "secrets" "own" (include "specpool.jobSettings" . | fromJson) "entries" $entries }}
{{- $name := include "specpool.name" $it }}
---
# It owns the Secrets, so they go when the release does. It stays without a Job, since the values may have come to name them.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
{{- if $wanted }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [{{ $name }}], verbs: [get]}
  # Renewing a Secret's owner takes the right to delete it.
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $names }}, verbs: [get, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
{{- $pod := include "specpool.secretsPod" $it }}
# A Job's pod cannot be changed, so each revision, and each other pod, gets a Job with another name.
apiVersion: batch/v1
kind: Job
metadata:
  {{- $suffix := print .Release.Revision $pod | sha256sum | trunc 8 }}
  {{- include "specpool.metadata" (dict "root" . "role" "secrets" "name" (printf "%s-%s" $name $suffix) "annotations" $it.own.annotations) | nindent 2 }}
spec:
  template:
    {{- $pod | nindent 4 }}
{{- end }}
