{{- $own := .Values.poolSecret }}
{{- if not $own.name }}
{{- $it := dict "root" . "role" "pool" }}
{{- $live := lookup "v1" "Secret" .Release.Namespace (include "specpool.name" $it) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
data:
  {{ quote $own.key }}: {{ dig "data" $own.key (randAlphaNum 43 | b64enc) $live | quote }}
{{- end }}
