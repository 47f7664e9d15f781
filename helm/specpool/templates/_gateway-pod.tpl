{{/* The template of a gateway's pod, for its Deployment and its dry run. */}}
{{- define "specpool.gatewayPod" -}}
{{- with .root }}
{{- $own := .Values.gateway }}
{{- $it := dict "root" . "role" "gateway" "own" $own "env" (include "specpool.memberEnv" .) }}
{{- $secrets := dict "api-keys" (include "specpool.apiKeysSecret" .) "tls" $own.tls.secretName }}
{{- $_ := set $it "podLabels" (dict (include "specpool.selfPaced" .) "true") }}
{{- $hasTls := include "specpool.gatewayHasTls" . | empty | not }}
{{- /* On the port that serves, since cloud load balancers copy this probe for their own health check. */}}
{{- $_ := set $it "readiness" (dict "path" "/health" "port" "http" "scheme" ($hasTls | ternary "HTTPS" "HTTP")) }}
{{- $changeover := include "specpool.changeover" . | fromYaml }}
{{- $comeFirst := eq (toString $changeover.first) "gateways" }}
{{- /* When they come first, their requests also wait for the old gateways to drain. */}}
{{- $outage := add $own.outageSeconds ($comeFirst | ternary (add $own.drainDelaySeconds $own.drainSeconds) 0) -}}
metadata:
  {{- include "specpool.podMetadata" $it | nindent 2 }}
spec:
  {{- include "specpool.podSettings" $it | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $own.drainDelaySeconds $own.drainSeconds 10 }}
  containers:
    - {{ include "specpool.container" $it | indent 6 | trim }}
      args:
        - gateway
        {{- include "specpool.targetFlags" . | nindent 8 }}
        {{- include "specpool.poolFlags" . | nindent 8 }}
        - {{ printf "--host=%s" $own.host | quote }}
        - --service={{ include "specpool.service" . }}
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
      {{- include "specpool.env" $it | nindent 6 }}
      ports:
        - {name: http, containerPort: 8000}
        - {name: grpc, containerPort: 50051}
        - {name: stream, containerPort: 50052}
        - {name: metrics, containerPort: 9400}
      {{- include "specpool.probes" $it | nindent 6 }}
      resources: {{ include "specpool.resourcesWithDisk" $it }}
      volumeMounts:
        {{- include "specpool.memberMounts" $it | nindent 8 }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, mountPath: /etc/{{ $name }}, readOnly: true}
        {{- end }}
        {{- end }}
  volumes:
    {{- include "specpool.memberVolumes" $it | nindent 4 }}
    {{- range $name, $secret := $secrets }}
    {{- if $secret }}
    - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
    {{- end }}
    {{- end }}
{{- end }}
{{- end -}}
