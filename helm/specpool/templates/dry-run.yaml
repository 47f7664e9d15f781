{{- /*
An old worker goes before its successor starts, so a wrong edit would be an outage. These hooks run each role's new pod
first, as `specpool dry-run`. Each is made from the role's own template, less whatever would make it a member. The chart's
Redis is tried too, since an upgrade leaves its pod alone, and a wrong edit would show only at the next eviction.
*/}}

{{/* The Job's pod, from the role's "pod". */}}
{{- define "specpool.dryRunPod" -}}
{{- $values := .root.Values -}}
{{- $spec := omit .pod.spec "affinity" "initContainers" "resourceClaims" "schedulingGates" "terminationGracePeriodSeconds" "topologySpreadConstraints" -}}
{{- $_ := set $spec "restartPolicy" "Never" -}}
{{- $member := first .pod.spec.containers -}}

{{- /* Beside a running pod it finds any ReadWriteOnce volume attached, and pulls the image where it will be needed. */ -}}
{{- $peers := dict "labelSelector" (dict "matchLabels" (include "specpool.selector" . | fromYaml)) "topologyKey" "kubernetes.io/hostname" -}}
{{- $near := dict "preferredDuringSchedulingIgnoredDuringExecution" (list (dict "weight" 100 "podAffinityTerm" $peers)) -}}
{{- $_ := set $spec "affinity" (set (pick (.pod.spec.affinity | default dict) "nodeAffinity") "podAffinity" $near) -}}
{{- /* Some clusters add these by themselves, but only to a pod that asks for the device. */ -}}
{{- range $device, $_ := ($member.resources).limits -}}
{{- if contains "/" $device -}}
{{- $_ := set $spec "tolerations" (append ($spec.tolerations | default list) (dict "key" $device "operator" "Exists" "effect" "NoSchedule") | uniq) -}}
{{- end -}}
{{- end -}}

{{- /* The Secrets that the chart makes may not exist yet, as at Argo CD's first sync, so it does without them. */ -}}
{{- $made := list -}}
{{- range $role, $_ := include "specpool.madeSecrets" .root | fromJson -}}
{{- $made = append $made (include "specpool.name" (dict "root" $.root "role" $role)) -}}
{{- end -}}
{{- range $member.env -}}
{{- if has (dig "valueFrom" "secretKeyRef" "name" "" .) $made }}{{ $_ := set (unset . "valueFrom") "value" "dry-run" }}{{ end -}}
{{- end -}}
{{- $words := $member.args -}}
{{- range $spec.volumes -}}
{{- if has (dig "secret" "secretName" "" .) $made -}}
{{- $_ := set (unset . "secret") "emptyDir" dict -}}
{{- if eq .name "api-keys" }}{{ $words = append (without $words "--api-key-dir=/etc/api-keys") "--api-key=dry-run" }}{{ end -}}
{{- end -}}
{{- end -}}

{{- $container := omit $member "ports" "startupProbe" "readinessProbe" "livenessProbe" -}}
{{- if eq .role "redis" -}}
{{- /* No NetworkPolicy covers this one, so it listens only to itself. It leaves the running one's files alone. */ -}}
{{- $script := printf "\"$@\" --bind 127.0.0.1 --dir /tmp & until %s; do kill -0 $! || exit 1; sleep 1; done; kill $!" (last $member.readinessProbe.exec.command) -}}
{{- $_ := set $container "command" (concat (list "sh" "-c" $script "sh") $member.command) -}}
{{- with .pod.spec.initContainers }}{{ $_ := set $spec "initContainers" . }}{{ end -}}
{{- else -}}
{{- $command := list "dry-run" -}}
{{- if $values.redis.external.host }}{{ $command = append $command "--check-redis" }}{{ end -}}
{{- /* Init containers may need the GPU or take an hour, so they are left out; but they may also write the files. */ -}}
{{- if .pod.spec.initContainers }}{{ $command = append $command "--flags-only" }}{{ end -}}
{{- if eq .role "draft" }}{{ $command = append $command (printf "--pool-model=%s" $values.target.model | replace "$" "$$") }}{{ end -}}
{{- $_ := set $container "args" (concat $command $words) -}}
{{- end -}}
{{- $small := dict "requests" (dict "cpu" "100m" "memory" "512Mi") -}}
{{- $_ := set $container "resources" (mergeOverwrite $small (($values.dryRun).resources | default dict)) -}}
{{- $_ := set $spec "containers" (list $container) -}}

{{- /* The role's annotations may bring it volumes or credentials. Its labels could get it selected, so it has the Jobs'. */ -}}
{{- $labels := merge (dict) (($values.jobs).podLabels | default dict) -}}
{{- $annotations := merge (dict) (($values.jobs).podAnnotations | default dict) ((get $values .role).podAnnotations | default dict) -}}
{{- if eq ($values.mesh | default "none") "none" -}}
{{- /* A mesh that the values do not name would add a sidecar that never ends. */ -}}
{{- $_ := merge $labels (dict "sidecar.istio.io/inject" "false") -}}
{{- $_ := set $annotations "linkerd.io/inject" "disabled" -}}
{{- end -}}
{{- $own := dict "podLabels" $labels "podAnnotations" $annotations -}}
metadata:
  {{- include "specpool.podMetadata" (dict "root" .root "role" (print "dry-run-" .role) "own" $own) | nindent 2 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end -}}

{{- $own := .Values.dryRun | default dict }}
{{- $roles := append (include "specpool.workerRoles" . | splitList " ") "gateway" }}
{{- if not .Values.redis.external.host }}{{ $roles = append $roles "redis" }}{{ end }}
{{- range $role := $roles }}
{{- $member := dict "root" $ "role" $role }}
{{- $pod := include (printf "specpool.%sPod" (has $role (list "draft" "target") | ternary "worker" $role)) $member }}
{{- $live := lookup "apps/v1" (eq $role "redis" | ternary "StatefulSet" "Deployment") $.Release.Namespace (include "specpool.name" $member) }}
{{- $isChanged := ne (dig "metadata" "annotations" "specpool.io/pod-hash" "" $live) (include "specpool.podHash" $pod) }}
{{- /* A role without pods has none to lose, unless it must wake. Argo CD and `helm template` can look nothing up, and try every role. */}}
{{- $isAtRisk := or (not $.Release.IsUpgrade) (and $isChanged (or (dig "spec" "replicas" 0 $live) (include "specpool.operatorScalesToZero" $))) }}
{{- if and (dig "enabled" true $own) $isAtRisk }}
{{- $template := include "specpool.dryRunPod" (set $member "pod" (fromYaml $pod)) }}
{{- $it := dict "root" $ "role" (print "dry-run-" $role) "own" ($.Values.jobs | default dict) "events" "pre-upgrade" }}
{{- /* After the prefetch, whose files it then finds. */}}
{{- $_ := set $it "annotations" (set (include "specpool.hookAnnotations" $it | fromYaml) "helm.sh/hook-weight" "1") }}
{{- if not $live }}
{{- /* kubectl takes it for a plain Job, whose pod cannot be changed. */}}
{{- $_ := set $it "name" (printf "%s-dry-run-%s" (include "specpool.fullname" $) (include "specpool.podHash" $template | trunc 8)) }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "specpool.metadata" $it | nindent 2 }}
  {{- with $live }}
  # Helm does not uninstall hooks, so one that has failed goes with what it tried.
  ownerReferences: [{apiVersion: apps/v1, kind: {{ .kind }}, name: {{ quote .metadata.name }}, uid: {{ quote .metadata.uid }}}]
  {{- end }}
spec:
  backoffLimit: 0
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}]
  activeDeadlineSeconds: {{ $own.deadlineSeconds | default 900 | int }}
  ttlSecondsAfterFinished: 3600
  template:
    {{- $template | nindent 4 }}
{{- end }}
{{- end }}
