{{- define "specpool.workerEnv" -}}
{{ include "specpool.memberEnv" . }}
{{- with .Values.nccl }}
- {name: NCCL_DEBUG, value: {{ quote .debug }}}
- {name: NCCL_IB_DISABLE, value: {{ .rdma.enabled | ternary "0" "1" | quote }}}
{{- with .socketInterface }}
- {name: NCCL_SOCKET_IFNAME, value: {{ quote . }}}
{{- end }}
{{- if and .rdma.enabled .rdma.hca }}
- {name: NCCL_IB_HCA, value: {{ quote .rdma.hca }}}
{{- end }}
{{- end }}
{{- end -}}

{{/* The template of a worker's pod, for its Deployment and its dry run. */}}
{{- define "specpool.workerPod" -}}
{{- $root := .root }}
{{- $role := .role }}
{{- $learning := $root.Values.learning | default dict }}
{{- $isHead := or $root.Values.draft.head (eq $root.Values.draft.model "mtp") }}
{{- $own := get $root.Values $role }}
{{- $learns := and $learning.enabled (or (eq $role "draft") ($own.localDraft).enabled) }}
{{- $rdma := $root.Values.nccl.rdma }}
{{- $it := dict "root" $root "role" $role "own" $own "env" (include "specpool.workerEnv" $root) }}
{{- if and $rdma.enabled $rdma.networks }}{{ $_ := set $it "podAnnotations" (dict "k8s.v1.cni.cncf.io/networks" $rdma.networks) }}{{ end }}
{{- $devices := $rdma.enabled | ternary (deepCopy $rdma.resources) dict }}
{{- $ranks := $own.tensorParallel | default 1 }}
{{- if and $own.gpu.count $own.gpu.resource }}
{{- $_ := set $devices $own.gpu.resource (mul $own.gpu.count $ranks) }}
{{- else if and $own.gpu.count (not $own.resourceClaims) }}
{{- fail (printf "%s.gpu.resource is empty, so %s.resourceClaims must claim the GPUs" $role $role) }}
{{- end }}
{{- /* Whose weights the pod loads. A head needs parts of its target's. */}}
{{- $loads := list $role }}
{{- if and (eq $role "target") (or $isHead ($own.localDraft).enabled) }}{{ $loads = append $loads "draft" }}{{ end }}
{{- if and (eq $role "draft") (or $isHead (eq $own.model "self")) }}{{ $loads = append $loads "target" }}{{ end }}
{{- $resources := include "specpool.resourcesWithDisk" (set $it "loads" $loads) | fromJson }}
{{- if and $own.resourceClaims (not (hasKey $resources "claims")) }}
{{- $claims := list }}
{{- range $own.resourceClaims }}{{ $claims = append $claims (pick . "name") }}{{ end }}
{{- $_ := set $resources "claims" $claims }}
{{- end -}}
metadata:
  {{- include "specpool.podMetadata" $it | nindent 2 }}
spec:
  {{- include "specpool.podSettings" $it | nindent 2 }}
  {{- if and $root.Values.autoscaler.sharedBudget (include "specpool.isAutoscaled" $root) }}
  schedulingGates: [{name: specpool.io/budget}]
  {{- end }}
  terminationGracePeriodSeconds: {{ add $own.drainSeconds 10 }}
  containers:
    - {{ include "specpool.container" $it | indent 6 | trim }}
      args:
        - {{ $role }}
        {{- if eq $role "target" }}
        {{- include "specpool.targetFlags" $root | nindent 8 }}
        - --tensor-parallel={{ int $ranks }}
        {{- if ($own.localDraft).enabled }}
        {{- if gt (int $ranks) 1 }}{{ fail "target.localDraft does not go with target.tensorParallel" }}{{ end }}
        {{- $draft := required "target.localDraft needs draft.model" $root.Values.draft.model }}
        - {{ include "specpool.literal" (printf "--draft=%s" $draft) }}
        - --draft-kv-cache-size={{ $own.localDraft.kvCacheSize | default "1GiB" }}
        {{- end }}
        {{- if $isHead }}
        - {{ include "specpool.literal" (printf "--head=%s" (required "draft.head needs draft.model" $root.Values.draft.model)) }}
        {{- end }}
        {{- else }}
        - {{ include "specpool.literal" (printf "--model=%s" $own.model) }}
        {{- if or $isHead (eq $own.model "self") }}
        - {{ include "specpool.literal" (printf "--target=%s" $root.Values.target.model) }}
        {{- end }}
        {{- end }}
        {{- if $learns }}
        - --learn=/learned
        {{- end }}
        {{- if and $learning.enabled (eq $role "target") }}
        - --learn-sample={{ $learning.sampleTokens | default 262144 | int }}
        {{- end }}
        {{- include "specpool.poolFlags" $root | nindent 8 }}
        {{- /* A draft that waited for the targets on a spare device could keep that from them for good. */}}
        {{- if or (eq $role "target") (not (toString $own.rollingUpdate.maxSurge | trimSuffix "%" | int)) }}
        - --service={{ include "specpool.service" $root }}
        {{- end }}
        - --device={{ if $own.gpu.count }}cuda{{ else }}cpu{{ end }}
        - --host=$(POD_IP)
        - --instance=$(POD_NAME)
        - --drain-timeout={{ int $own.drainSeconds }}
        - --stall-timeout={{ int $own.stallSeconds }}
        {{- range $own.args }}
        - {{ toJson . }}
        {{- end }}
      {{- include "specpool.env" $it | nindent 6 }}
      ports:
        - {name: grpc, containerPort: 50051}
        - {name: stream, containerPort: 50052}
        - {name: metrics, containerPort: 9400}
      {{- include "specpool.probes" $it | nindent 6 }}
      resources:
        {{- merge $resources (dict "limits" $devices) | toYaml | nindent 8 }}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        {{- if $learns }}
        - {name: learned, mountPath: /learned}
        {{- end }}
        {{- include "specpool.memberMounts" $it | nindent 8 }}
  volumes:
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $own.sharedMemory }}}}
    {{- if $learns }}
    - {{ merge (dict "name" "learned") $learning.volume | toJson }}
    {{- end }}
    {{- include "specpool.memberVolumes" $it | nindent 4 }}
{{- end -}}
