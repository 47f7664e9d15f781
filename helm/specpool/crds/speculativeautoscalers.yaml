apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: speculativeautoscalers.specpool.io
spec:
  group: specpool.io
  scope: Namespaced
  names:
    kind: SpeculativeAutoscaler
    plural: speculativeautoscalers
    singular: speculativeautoscaler
    shortNames: [spa]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Mode, type: string, jsonPath: .spec.mode}
        - {name: M, type: integer, jsonPath: .status.desired.drafts, description: Drafts wanted}
        - {name: "N", type: integer, jsonPath: .status.desired.targets, description: Targets wanted}
        - {name: Acceptance, type: number, jsonPath: .status.acceptance}
        - {name: K, type: integer, jsonPath: .status.k}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status', priority: 1}
        - {name: Layout, type: string, jsonPath: .status.layout, priority: 1}
        - {name: Requests, type: integer, jsonPath: .status.requests, priority: 1}
        - {name: Goodput, type: number, jsonPath: .status.goodput, priority: 1}
        - {name: Expected, type: number, jsonPath: .status.expectedGoodput, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Reason, type: string, jsonPath: .status.reason}
      schema:
        openAPIV3Schema:
          description: Sets the replicas of a specpool's draft and target Deployments, within one budget.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [gatewayAddress, target, budget]
              x-kubernetes-validations:
                - rule: "!has(self.draft) || self.draft.deployment != self.target.deployment"
                  message: draft and target must name different Deployments
                - rule: >-
                    double(self.target.minReplicas > 0 ? self.target.minReplicas : 1) * self.target.costWeight
                    + (has(self.draft) ? double(self.draft.minReplicas) * self.draft.costWeight : 0.0)
                    <= self.budget + 0.000000001
                  message: the budget must cover both pools' minReplicas and at least one target, at their costWeight
              properties:
                mode:
                  description: Recommend only writes the status.
                  type: string
                  enum: [Auto, Recommend]
                  default: Auto
                gatewayAddress:
                  description: HOST:PORT or grpcs://HOST:PORT of the pool's gRPC API, where the operator reads its metrics.
                  type: string
                  maxLength: 260
                  pattern: '^(grpcs://)?([A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\]):[0-9]{1,5}$'
                budget:
                  description: The most devices for both pools together, counted by their costWeight.
                  type: number
                  minimum: 0
                  exclusiveMinimum: true
                sharedBudget:
                  description: A GPUBudget in this namespace, of which it gets a share. Its own budget stays its ceiling.
                  type: string
                  maxLength: 253
                  pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$'
                target:
                  type: object
                  required: [deployment]
                  x-kubernetes-validations: &bounds
                    - rule: self.minReplicas <= self.maxReplicas
                      message: minReplicas must not exceed maxReplicas
                  properties:
                    deployment: &deployment
                      description: In this namespace. Each worker's --instance must be its pod's name.
                      type: string
                      maxLength: 240
                      pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$'
                    minReplicas:
                      description: With 0, a pool that is idle for stabilization.scaleDown has no target until a request comes.
                      type: integer
                      minimum: 0
                      default: 1
                    maxReplicas: {type: integer, minimum: 1, maximum: 1024, default: 64}
                    costWeight: &weight
                      description: What one replica takes of the budget.
                      type: number
                      minimum: 0.01
                      default: 1
                draft:
                  description: Without it, only the targets are scaled.
                  type: object
                  required: [deployment]
                  x-kubernetes-validations: *bounds
                  properties:
                    deployment: *deployment
                    minReplicas: {type: integer, minimum: 0, default: 0}
                    maxReplicas: {type: integer, minimum: 0, maximum: 1024, default: 64}
                    costWeight: *weight
                objectives:
                  description: For about nine requests in ten. With none, the budget is spent for the most goodput.
                  type: object
                  properties:
                    timeToFirstToken: &positive
                      type: string
                      maxLength: 32
                      pattern: &duration '^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$'
                      x-kubernetes-validations:
                        - {rule: "duration(self) > duration('0s')", message: must be longer than 0s}
                    timePerToken: *positive
                stabilization:
                  description: How long every plan must ask for a change before it is made.
                  type: object
                  default: {}
                  properties:
                    scaleUp:
                      description: For a split that costs as much or more.
                      type: string
                      pattern: *duration
                      default: 30s
                    scaleDown:
                      description: For a cheaper one.
                      type: string
                      pattern: *duration
                      default: 5m
                metricsWindow:
                  description: Rates are measured over this long.
                  type: string
                  maxLength: 32
                  pattern: *duration
                  default: 30s
                  x-kubernetes-validations:
                    - {rule: "duration(self) >= duration('1s')", message: must be at least 1s}
                schedulingTimeout:
                  description: Replicas that stay Pending this long are given back, and asked for again after twice as long.
                  type: string
                  maxLength: 32
                  pattern: *duration
                  default: 5m
                  x-kubernetes-validations:
                    - {rule: "duration(self) >= duration('1s')", message: must be at least 1s}
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                reason: {type: string, description: "Why it wants this split, or why it holds."}
                desired: &split
                  type: object
                  required: [drafts, targets]
                  properties:
                    drafts: {type: integer}
                    targets: {type: integer}
                wanted: *split  # only while a shared budget allows it less
                current: *split
                ready: *split
                acceptance: {type: number, description: "As last measured, which at M = 0 was by a probe."}
                layout: {type: string, description: "Where the plan's targets get drafts: pooled, co-located or plain."}
                k: {type: integer, description: The mean of the targets' choices.}
                requests: {type: integer, description: "In the pool, queued ones too."}
                goodput: {type: number, description: Committed tokens a second.}
                expectedGoodput: {type: number, description: Predicted for the latest plan.}
                nextProbeTime: {type: string, format: date-time}
                lastScaleTime: {type: string, format: date-time}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64}
