{{- $it := dict "root" . "role" "test" "own" (include "specpool.jobSettings" . | fromJson) }}
{{- $_ := set $it "annotations" (include "specpool.hookAnnotations" (set $it "events" "test") | fromYaml) }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
spec:
  backoffLimit: 0
  # Helm does not uninstall hooks, so one that has failed removes itself, after time to read its log.
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      {{- include "specpool.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "specpool.podSettings" $it | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{ include "specpool.container" $it | indent 10 | trim }}
          args:
            - check
            - {{ printf "--address=%s" (include "specpool.gatewayAddress" .) | quote }}
            {{- if include "specpool.mayHaveNoTarget" . }}
            - --timeout={{ max 120 .Values.gateway.outageSeconds }}  # its first request may have to wake the pool
            {{- end }}
          resources: {{ toJson $it.own.resources }}
          env:
            {{- include "specpool.callerEnv" . | indent 12 }}
          volumeMounts: {{ include "specpool.callerMounts" . }}
      volumes: {{ include "specpool.callerVolumes" . }}
