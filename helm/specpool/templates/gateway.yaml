{{- $own := .Values.gateway }}
{{- $it := dict "root" . "role" "gateway" "own" $own "replicas" $own.replicas "env" (include "specpool.memberEnv" .) }}
{{- $secrets := dict "api-keys" (include "specpool.apiKeysSecret" .) "tls" $own.tls.secretName }}
{{- $_ := set $it "podLabels" (dict (include "specpool.selfPaced" .) "true") }}
{{- $hasTls := include "specpool.gatewayHasTls" . | empty | not }}
{{- /* On the port that serves, since cloud load balancers copy this probe for their own health check. */}}
{{- $_ := set $it "readiness" (dict "path" "/health" "port" "http" "scheme" ($hasTls | ternary "HTTPS" "HTTP")) }}
{{- $grpc := $hasTls | ternary "tls" "kubernetes.io/h2c" }}
{{- $changeover := include "specpool.changeover" . | fromYaml }}
{{- $comeFirst := eq (toString $changeover.first) "gateways" }}
{{- /* When they come first, their requests also wait for the old gateways to drain. */}}
{{- $outage := add $own.outageSeconds ($comeFirst | ternary (add $own.drainDelaySeconds $own.drainSeconds) 0) }}
{{ include "specpool.deploymentHead" $it }}
  # A new pool's gateways all run beside the old ones, which stay until their last target goes.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  template:
    metadata:
      {{- include "specpool.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "specpool.podSettings" $it | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $own.drainDelaySeconds $own.drainSeconds 10 }}
      containers:
        - {{ include "specpool.container" $it | indent 10 | trim }}
          args:
            - gateway
            {{- include "specpool.targetFlags" . | nindent 12 }}
            {{- include "specpool.poolFlags" . | nindent 12 }}
            - {{ printf "--host=%s" $own.host | quote }}
            - --advertise-host=$(POD_IP)
            - --http-port=8000
            - --outage-timeout={{ $outage }}
            - --connection-age={{ int $own.connectionAgeSeconds }}
            - --drain-delay={{ int $own.drainDelaySeconds }}
            - --drain-timeout={{ add $own.drainDelaySeconds $own.drainSeconds }}
            {{- if $own.allowAnonymous }}
            - --allow-anonymous
            {{- else }}
            - --api-key-dir=/etc/api-keys
            {{- end }}
            {{- if $own.tls.secretName }}
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
            {{- end }}
            {{- range (.Values.learning).optOutTenants }}
            - {{ include "specpool.literal" (printf "--opt-out-tenant=%s" .) }}
            {{- end }}
            {{- range $own.args }}
            - {{ toJson . }}
            {{- end }}
            {{- if or $comeFirst (include "specpool.operatorScalesToZero" .) }}
            - --ready-without-targets
            {{- else if $changeover }}
            - --wait-for-targets={{ int $changeover.awaited }}  # no more may start until these gateways have replaced the old
            {{- end }}
          {{- include "specpool.env" $it | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            - {name: stream, containerPort: 50052}
            - {name: metrics, containerPort: 9400}
          {{- include "specpool.probes" $it | nindent 10 }}
          resources: {{ include "specpool.resourcesWithDisk" $it }}
          volumeMounts:
            {{- include "specpool.memberMounts" $it | nindent 12 }}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /etc/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        {{- include "specpool.memberVolumes" $it | nindent 8 }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
        {{- end }}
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
