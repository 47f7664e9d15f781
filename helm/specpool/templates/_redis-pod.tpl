{{/* As JSON. The probes use the socket, which asks for no certificate. */}}
{{- define "specpool.redisCommand" -}}
{{- $own := .Values.redis -}}
{{- $words := list "redis-server" "--save" "" "--dir" "/tmp" "--unixsocket" "/tmp/redis.sock" -}}
{{- $words = concat $words (list "--requirepass" "$(SPECPOOL_REDIS_PASSWORD)") -}}
{{- $words = concat $words (list "--maxmemory" ($own.maxMemory | default "256mb") "--maxmemory-policy" "noeviction") -}}
{{- if ($own.tls).secretName -}}
{{- $words = concat $words (list "--port" "0" "--tls-port" "6379") -}}
{{- $words = concat $words (list "--tls-cert-file" "/etc/redis-tls/tls.crt" "--tls-key-file" "/etc/redis-tls/tls.key") -}}
{{- $words = concat $words (list "--tls-ca-cert-file" (printf "/etc/redis-tls/%s" ($own.tls.caKey | default "ca.crt"))) -}}
{{- $words = concat $words (list "--tls-auth-clients" (empty $own.clientCertSecret | ternary "no" "yes")) -}}
{{- end -}}
{{- concat $words ($own.args | default list) | toJson -}}
{{- end -}}

{{/* The template of its pod, for its StatefulSet and its dry run. */}}
{{- define "specpool.redisPod" -}}
{{- with .root }}
{{- $own := deepCopy .Values.redis }}
{{- $_ := set $own "image" ($own.image | default .Values.gateway.image) }}
{{- /* In place of Kubernetes's five minutes. The first toleration that matches a taint counts, so the user's win. */}}
{{- range list "not-ready" "unreachable" }}
{{- $brief := dict "key" (printf "node.kubernetes.io/%s" .) "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 10 }}
{{- $_ := set $own "tolerations" (append ($own.tolerations | default list) $brief) }}
{{- end }}
{{- $mounts := append ($own.volumeMounts | default list) (dict "name" "tmp" "mountPath" "/tmp") }}
{{- $volumes := append ($own.volumes | default list) (dict "name" "tmp" "emptyDir" dict) }}
{{- $cli := "REDISCLI_AUTH=$SPECPOOL_REDIS_PASSWORD redis-cli -s /tmp/redis.sock" }}
{{- $ping := printf "%s ping | grep -q PONG" $cli }}
{{- $live := $ping }}
{{- with ($own.tls).secretName }}
{{- $mounts = append $mounts (dict "name" "redis-tls" "mountPath" "/etc/redis-tls" "readOnly" true) }}
{{- $volumes = append $volumes (dict "name" "redis-tls" "secret" (dict "secretName" .)) }}
{{- /* Redis reads a renewed certificate only when it is told to, and nothing else runs in its pod. */}}
{{- $live = printf "%s config set tls-cert-file /etc/redis-tls/tls.crt; %s" $cli $ping }}
{{- end }}
{{- $it := dict "root" . "role" "redis" "own" $own "env" (include "specpool.redisPassword" .) -}}
metadata:
  {{- include "specpool.podMetadata" $it | nindent 2 }}
spec:
  {{- include "specpool.podSettings" $it | nindent 2 }}
  # With any grace, a pod on a dead node would stay listed for ever, and a StatefulSet makes no other until it has gone.
  terminationGracePeriodSeconds: 0
  containers:
    - {{ include "specpool.container" $it | indent 6 | trim }}
      command: {{ include "specpool.redisCommand" . }}
      {{- include "specpool.env" $it | nindent 6 }}
      ports:
        - {name: redis, containerPort: 6379}
      readinessProbe:
        exec:
          command: [sh, -c, {{ toJson $ping }}]
        periodSeconds: 2
        timeoutSeconds: 5
      livenessProbe:
        exec:
          command: [sh, -c, {{ toJson $live }}]
        periodSeconds: 10
        timeoutSeconds: 5
      resources: {{ toJson $own.resources }}
      volumeMounts: {{ toJson $mounts }}
  volumes: {{ toJson $volumes }}
{{- end }}
{{- end -}}
