{{- if not .Values.redis.external.host }}
{{- $it := dict "root" . "role" "redis" }}
{{- $pod := include "specpool.redisPod" $it }}
# It saves nothing: gateways submit again whatever it loses.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- $annotations := dict "specpool.io/pod-hash" (include "specpool.podHash" $pod) }}
  {{- include "specpool.metadata" (dict "root" . "role" "redis" "annotations" $annotations) | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "specpool.name" $it }}
  podManagementPolicy: Parallel
  # Or every new image would stop the whole pool while it is pulled, and a wrong one would stop it for good.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "specpool.selector" $it | nindent 6 }}
  template:
    {{- $pod | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- /* The NetworkPolicy lets in only the pool's members, and so no waypoint. */}}
  {{- if eq (toString .Values.mesh) "istio" }}{{ $_ := set $it "labels" (dict "istio.io/use-waypoint" "none") }}{{ end }}
  {{- include "specpool.metadata" $it | nindent 2 }}
spec:
  selector:
    {{- include "specpool.selector" $it | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis, appProtocol: tcp}
{{- end }}
