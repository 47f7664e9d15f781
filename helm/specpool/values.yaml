# docs/kubernetes.md, and the pages that it lists, explain the choices. Unknown or misplaced values are refused.

# The version of this file's format.
valuesVersion: 1
fullnameOverride: ""
commonLabels: {}  # on every object and pod, and in no selector

image:
  repository: specpool  # none is published yet: build it, and push it to a registry of your own
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

models:
  # A Secret with a Hugging Face token, for gated models.
  tokenSecret: {name: "", key: token}
  # For models named s3://BUCKET/PREFIX. The Secret has AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and any AWS_SESSION_TOKEN.
  s3: {secretName: "", endpoint: "", region: ""}
  # Any volume source, mounted read-only at /models. For example: {persistentVolumeClaim: {claimName: models}}
  volume: {}
  # Where downloads and compiled kernels are kept. By default each pod has its own; a shared claim makes starts quicker.
  cache: {}
  # A Job that fills a shared cache before each install or upgrade.
  prefetch:
    enabled: false
    resources:
      requests: {cpu: "1", memory: 2Gi}
  # Change it when the weights behind an unchanged name change. The new pods then form a pool of their own.
  version: ""

# Each of target, draft, gateway, autoscaler and redis also takes: image (a whole reference), env, envFrom,
# initContainers, nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName, runtimeClassName,
# schedulerName, serviceAccountName (all but autoscaler), podAnnotations, podLabels, volumes and volumeMounts.

target:
  model: ""  # required: a hub name, NAME@REVISION, s3://BUCKET/PREFIX, or a folder under /models
  downloadGiB: 16  # of the model's files. Pods that download them to their node's disk request the room
  servedName: ""  # in the API; default: the model
  args: []  # more flags for `specpool target`, such as --max-model-len=8192
  replicas: null  # null leaves them to an HPA or KEDA. Not used while the autoscaler is in Auto mode
  gpu: {count: 1, resource: nvidia.com/gpu}  # count is 1 for each rank, or 0 to run on the CPU
  resourceClaims: []  # for DRA, as in a pod's spec. If they claim the GPUs, set gpu.resource to ""
  tensorParallel: 1  # ranks in a pod. Each counts against the autoscaler's budget
  # Also runs draft.model in each target's process, with this much memory for its KV. The target gets the rest.
  localDraft: {enabled: false, kvCacheSize: 1GiB}
  resources:
    requests: {cpu: "4", memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  sharedMemory: 1Gi  # /dev/shm, for NCCL
  loadSeconds: 3600  # to download and load, before the startup probe gives up
  stallSeconds: 60  # that the model loop may stand still, before the liveness probe fails
  # To hand over or finish its requests. When the model changes, the last old target has nobody to hand over to, so
  # this must cover your longest answer.
  drainSeconds: 120
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # needs no spare GPU
  disruptionBudget: {enabled: true, maxUnavailable: 1}

draft:
  model: ""  # a smaller model, a head, mtp or self: see docs/drafts.md. None: no draft pods
  head: false  # true for an EAGLE-3, DFlash or DSpark head, whose features the targets must keep
  downloadGiB: 3
  args: []
  replicas: null
  gpu: {count: 1, resource: nvidia.com/gpu}
  resourceClaims: []
  resources:
    requests: {cpu: "4", memory: 8Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  sharedMemory: 1Gi
  loadSeconds: 3600
  stallSeconds: 60
  drainSeconds: 30
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  disruptionBudget: {enabled: true, maxUnavailable: 1}

# Drafts learn from the targets' answers while idle. See docs/learning.md, and docs/security.md for what is kept.
learning:
  enabled: false
  # Required: where the versions are kept, which every draft pod mounts, and every target with a local draft. For
  # example: {persistentVolumeClaim: {claimName: learned}}, which is ReadWriteMany if they are on several nodes.
  volume: {}
  sampleTokens: 262144  # of finished answers, in each target's memory
  optOutTenants: []  # by their entries' names in gateway.apiKeysSecret

nccl:
  socketInterface: eth0
  debug: WARN
  rdma:
    enabled: false
    resources: {}  # for each worker, such as {rdma/hca_shared_devices_a: 1}
    hca: ""  # NCCL_IB_HCA
    networks: ""  # Multus networks to attach

gateway:
  args: []
  replicas: 2  # null leaves them to an HPA
  host: 0.0.0.0  # "::" on an IPv6 cluster
  resources:
    requests: {cpu: "1", memory: 1Gi}
  loadSeconds: 600
  outageSeconds: 900  # that requests wait for Redis or a target. With one target or none, it must cover loading the model
  drainDelaySeconds: 5  # that a terminating gateway still takes requests, while load balancers catch up
  drainSeconds: 300
  connectionAgeSeconds: 60  # after which a client connects again, and so finds new gateways
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  # A Secret with an entry for each tenant, which has its API keys, one on each line. By default a key is made once,
  # in the Secret RELEASE-specpool-api-keys.
  apiKeysSecret: ""
  allowAnonymous: false  # true asks for no key: for a proxy in front that checks callers itself
  # A kubernetes.io/tls Secret, for HTTP and gRPC. The operator and `helm test` check it against the Service's name,
  # or serverName, with the authority in the Secret's entry caKey, or with the public ones if that is empty.
  tls: {secretName: "", caKey: ca.crt, serverName: ""}
  service: {type: ClusterIP, httpPort: 8000, grpcPort: 50051, annotations: {}}

# The ways in from outside the cluster, for the HTTP API. See docs/kubernetes-networks.md.
ingress:
  enabled: false
  className: ""
  hosts: []  # empty is any
  tlsSecretName: ""
  annotations: {}
httpRoute:
  enabled: false
  parentRefs: []  # required, such as [{name: shared, namespace: gateways}]
  hostnames: []
  byModel: false  # true takes only requests for this release's model, so that releases can share an endpoint
  moreModels: []  # further names to take, such as LoRA adapters'
  timeout: 0s  # for a whole answer. 0s is none, and "" leaves it to the Gateway
  annotations: {}
# With a name, the route leads to that InferencePool. With a picker's Service too, the chart makes the pool.
inferencePool:
  name: ""
  endpointPicker: {service: "", port: 9002, failureMode: FailOpen}

# The operator, and the SpeculativeAutoscaler that it serves. See docs/autoscaling.md.
autoscaler:
  enabled: true
  mode: Auto  # or Recommend
  budget: 2  # devices
  sharedBudget: ""  # a GPUBudget to share with other releases: see examples/gpu-budget.yaml. budget stays this one's most
  # minReplicas: 0 scales an idle pool to zero. If anything but the operator does that, such as KEDA, put
  # --ready-without-targets in gateway.args.
  target: {minReplicas: 1, maxReplicas: 64, costWeight: 1}
  draft: {minReplicas: 0, maxReplicas: 64, costWeight: 1}
  objectives: {timeToFirstToken: 2s, timePerToken: 25ms}  # for nine requests in ten; null drops one
  stabilization: {scaleUp: 30s, scaleDown: 5m}
  metricsWindow: 30s
  schedulingTimeout: 5m  # replicas that no node takes for this long are given back
  args: []
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 256Mi}

redis:
  # A Secret with the password. By default one is made once, in the cluster.
  passwordSecret: {name: "", key: password}
  resources:
    requests: {cpu: "1", memory: 512Mi}
  # By default the gateways' image, which every cluster that runs specpool can pull. Redis's or Valkey's own is far smaller.
  image: ""
  maxMemory: 256mb  # when it is full, new requests get a 429. Leave the pod twice as much
  args: []  # more words for redis-server, such as [--io-threads, "2"]
  disruptionBudget: {enabled: true, maxUnavailable: 1}  # 0 holds a node's drain until you delete the pod
  # A kubernetes.io/tls Secret for the name RELEASE-specpool-redis, with its authority in the entry caKey.
  tls: {secretName: "", caKey: ca.crt}
  # A kubernetes.io/tls Secret that gateways and workers show to either kind of Redis. The chart's then requires it.
  clientCertSecret: ""
  # With a host, the chart runs no Redis of its own.
  external:
    kind: single  # or sentinel, or cluster
    host: ""
    moreHosts: []  # further Sentinels or Cluster nodes, on the same port
    port: 6379  # Sentinels usually have 26379
    sentinel: {service: mymaster, passwordSecret: {name: "", key: password}}
    username: ""
    tls: true
    caSecret: {name: "", key: ca.crt}  # default: the image's public authorities

# A Secret with the credential that the pool's own members show each other. By default one is made once.
poolSecret: {name: "", key: secret}

# The chart's Jobs, `helm test` among them. They also take affinity, priorityClassName and schedulerName; and image,
# nodeSelector and tolerations, which by default are the gateways'.
jobs:
  annotations: {}
  podAnnotations: {}
  podLabels: {}
  resources:
    requests: {cpu: 10m, memory: 128Mi}

# Before an upgrade changes anything, a Job tries each role's new pod. See docs/kubernetes-pods.md.
dryRun:
  enabled: true
  deadlineSeconds: 900  # to find a node, pull the image and finish. Helm gives up at its own --timeout too
  resources:
    requests: {cpu: 100m, memory: 512Mi}

# See docs/observability.md. The first two need the Prometheus Operator's CRDs.
monitoring:
  podMonitor: {enabled: false, interval: 15s, labels: {}}
  alerts: {enabled: false, labels: {}, firstTokenSeconds: 10}
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}  # a ConfigMap, for Grafana's sidecar
  # An OTLP collector, such as http://collector:4317, and the share of requests to trace unless their caller decides.
  tracing: {endpoint: "", protocol: grpc, ratio: 0.1}
  logs: {format: json, level: info}

networkPolicy:
  enabled: true
  clientsFrom: []  # NetworkPolicy peers that may call the gateways; empty is anyone
  metricsFrom: []  # and that may scrape

# The service mesh that the namespace is in: none, istio (with sidecars or ambient) or linkerd.
mesh: none

# true leaves the IDs 65532 below out, for the cluster to assign its own. auto does so if the cluster is OpenShift.
openShift: auto
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
