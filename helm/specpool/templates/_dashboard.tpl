{{/* Grafana's JSON, from files/dashboard.yaml: three panels to a line. One dashboard serves every release. */}}
{{- define "specpool.dashboard" -}}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" -}}
{{- $pool := `namespace="$namespace", release="$release"` -}}
{{- $panels := list -}}
{{- $y := 0 -}}
{{- range $row := .Files.Get "files/dashboard.yaml" | replace "$POOL" $pool | replace "$WINDOW" "$__rate_interval" | fromYamlArray -}}
  {{- $panels = append $panels (dict "id" (add1 (len $panels)) "type" "row" "title" $row.title "gridPos" (dict "x" 0 "y" $y "w" 24 "h" 1)) -}}
  {{- range $index, $panel := $row.panels -}}
    {{- $targets := list -}}
    {{- range $legend, $query := $panel.queries -}}
      {{- $targets = append $targets (dict "refId" (printf "Q%d" (len $targets)) "expr" $query "legendFormat" $legend "datasource" $source) -}}
    {{- end -}}
    {{- $place := dict "x" (mul 8 (mod $index 3)) "y" (add $y 1 (mul 8 (div $index 3))) "w" 8 "h" 8 -}}
    {{- $look := dict "defaults" (dict "unit" ($panel.unit | default "short") "min" 0) "overrides" list -}}
    {{- $panels = append $panels (dict "id" (add1 (len $panels)) "type" "timeseries" "title" $panel.title "gridPos" $place "datasource" $source "fieldConfig" $look "targets" $targets) -}}
  {{- end -}}
  {{- $y = add $y 1 (mul 8 (div (add (len $row.panels) 2) 3)) -}}
{{- end -}}
{{- $variables := list
  (dict "name" "datasource" "type" "datasource" "query" "prometheus")
  (dict "name" "namespace" "type" "query" "datasource" $source "refresh" 2 "query" "label_values(specpool_queue_depth, namespace)")
  (dict "name" "release" "type" "query" "datasource" $source "refresh" 2 "query" `label_values(specpool_queue_depth{namespace="$namespace"}, release)`)
-}}
{{- dict "uid" "specpool" "title" "specpool" "schemaVersion" 39 "refresh" "30s" "time" (dict "from" "now-1h" "to" "now") "templating" (dict "list" $variables) "panels" $panels | toJson -}}
{{- end -}}
