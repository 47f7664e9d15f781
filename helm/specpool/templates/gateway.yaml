{{- $own := .Values.gateway }}
{{- $it := dict "root" . "role" "gateway" "own" $own "replicas" $own.replicas }}
{{- $_ := set $it "pod" (include "specpool.gatewayPod" $it) }}
{{- $hasTls := include "specpool.gatewayHasTls" . | empty | not }}
{{- $grpc := $hasTls | ternary "tls" "kubernetes.io/h2c" }}
{{ include "specpool.deploymentHead" $it }}
  # A new pool's gateways all run beside the old ones, which stay until their last target goes.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  template:
    {{- $it.pod | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "specpool.metadata" (dict "root" . "role" "gateway" "name" (include "specpool.fullname" .) "annotations" $own.service.annotations) | nindent 2 }}
spec:
  type: {{ $own.service.type }}
  selector:
    {{- include "specpool.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: {{ int $own.service.httpPort }}, targetPort: http, appProtocol: {{ $hasTls | ternary "https" "http" }}}
    - {name: grpc, port: {{ int $own.service.grpcPort }}, targetPort: grpc, appProtocol: {{ $grpc }}}
---
# Resolves to every gateway, so that one SDK client spreads its calls over them all.
apiVersion: v1
kind: Service
metadata:
  {{- include "specpool.metadata" (dict "root" . "role" "gateway" "name" (printf "%s-gateways" (include "specpool.fullname" .))) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "specpool.selector" $it | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ $grpc }}}
