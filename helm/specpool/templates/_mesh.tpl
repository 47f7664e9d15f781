{{/* What a service mesh needs of the pods and of their NetworkPolicies. */}}

{{/*
Meshed traffic arrives at tunnelPorts, whatever port it was sent to. A sidecar serves its metrics at metricsPorts, and
Istio's the pod's too. In Istio's ambient mode the kubelet's probes seem to come from probesFrom.
*/}}
{{- define "specpool.mesh" -}}
{{- if eq (toString .Values.mesh) "istio" -}}
tunnelPorts: [15008]
metricsPorts: [15020, 15090]
probesFrom: [169.254.7.127/32, "fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128"]
{{- else if eq (toString .Values.mesh) "linkerd" -}}
tunnelPorts: [4143]
metricsPorts: [4191]
{{- end -}}
{{- end -}}

{{/*
A native sidecar outlives a draining container, and lets a Job end.

Members dial each other by address, which Istio's sidecars pass on without their mTLS, and a strict one then refuses.
Linkerd's would wait ten seconds to tell the protocol of a silent link. So the stream port, which has mutual TLS of its
own, and the ports that NCCL and Gloo pick, from Linux's ephemeral range, go round the sidecars. So do metrics.
*/}}
{{- define "specpool.meshAnnotations" -}}
{{- $isWorker := has .role (list "draft" "target") -}}
{{- $dialsWorkers := has .role (list "gateway" "test") -}}
{{- $direct := get (dict "gateway" "9400,50052" "operator" "9400") .role -}}
{{- if eq (toString .root.Values.mesh) "istio" }}
sidecar.istio.io/nativeSidecar: "true"
{{- if $isWorker }}
traffic.sidecar.istio.io/includeInboundPorts: "50051"
{{- else if $direct }}
traffic.sidecar.istio.io/excludeInboundPorts: {{ quote $direct }}
{{- end }}
{{- if or $isWorker $dialsWorkers }}
traffic.sidecar.istio.io/excludeOutboundPorts: "50052"
{{- end }}
{{- else if eq (toString .root.Values.mesh) "linkerd" }}
config.alpha.linkerd.io/proxy-enable-native-sidecar: "true"
config.beta.linkerd.io/proxy-enable-native-sidecar: "true"
{{- if $isWorker }}
config.linkerd.io/skip-inbound-ports: 9400,32768-50050,50052-60999
config.linkerd.io/skip-outbound-ports: 32768-50050,50052-60999
{{- end }}
{{- if $direct }}
config.linkerd.io/skip-inbound-ports: {{ quote $direct }}
{{- end }}
{{- if $dialsWorkers }}
config.linkerd.io/skip-outbound-ports: "50052"
{{- end }}
{{- end }}
{{- end -}}
