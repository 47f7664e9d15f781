{{- $own := .Values.autoscaler }}
{{- if include "specpool.hasOperator" . }}
{{- $env := print (include "specpool.processEnv" .) (include "specpool.callerEnv" .) }}
{{- $it := dict "root" . "role" "operator" "own" $own "replicas" $own.replicas "env" $env }}
{{- $name := include "specpool.name" $it }}
{{- $target := include "specpool.name" (dict "root" . "role" "target") }}
{{- $deployments := list $target (include "specpool.name" (dict "root" . "role" "draft")) }}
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
  - {apiGroups: [specpool.io], resources: [speculativeautoscalers], verbs: [list]}
  - {apiGroups: [specpool.io], resources: [speculativeautoscalers/status], verbs: [update]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: {{ toJson $deployments }}, verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $target }}-autoscaler], verbs: [get, update]}
  {{- with $own.sharedBudget }}
  - {apiGroups: [specpool.io], resources: [gpubudgets], resourceNames: [{{ quote . }}], verbs: [get]}
  - {apiGroups: [specpool.io], resources: [gpubudgets/status], resourceNames: [{{ quote . }}], verbs: [update]}
  {{- end }}
  {{- if include "specpool.isAutoscaled" . }}
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: {{ toJson $deployments }}, verbs: [update]}
  # To mark the least busy pod for deletion, and to lift a shared budget's gate. RBAC cannot narrow this by label.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
{{ include "specpool.deploymentHead" $it }}
  template:
    metadata:
      {{- include "specpool.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "specpool.podSettings" $it | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - {{ include "specpool.container" $it | indent 10 | trim }}
          args:
            - operator
            - --deployment={{ $target }}
            - --host=$(POD_IP)
            {{- include "specpool.telemetryFlags" . | nindent 12 }}
            {{- range $own.args }}
            - {{ toJson . }}
            {{- end }}
          {{- include "specpool.env" $it | nindent 10 }}
          ports:
            - {name: metrics, containerPort: 9400}
          {{- include "specpool.probes" $it | nindent 10 }}
          resources: {{ toJson $own.resources }}
          volumeMounts: {{ concat ($own.volumeMounts | default list) (include "specpool.callerMounts" . | fromJsonArray) | default list | toJson }}
      volumes: {{ concat ($own.volumes | default list) (include "specpool.callerVolumes" . | fromJsonArray) | default list | toJson }}
{{- end }}
