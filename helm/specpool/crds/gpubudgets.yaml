apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpubudgets.specpool.io
spec:
  group: specpool.io
  scope: Namespaced
  names:
    kind: GPUBudget
    plural: gpubudgets
    singular: gpubudget
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Devices, type: number, jsonPath: .spec.devices}
        - {name: Held, type: number, jsonPath: .status.held}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          description: Devices that are shared among the SpeculativeAutoscalers that name it as their sharedBudget.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [devices]
              properties:
                devices:
                  description: The most for all members' pods together, counted by their costWeight.
                  type: number
                  minimum: 0
                  exclusiveMinimum: true
                  maximum: 16384
            status:
              description: The members' operators write it, so a budget without any keeps this default.
              type: object
              default:
                held: 0
                conditions:
                  - type: Ready
                    status: "True"
                    reason: NoMembers
                    message: no autoscaler has joined
                    lastTransitionTime: "1970-01-01T00:00:00Z"
              properties:
                held: {type: number, description: By all members.}
                members:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name, share, held, least, needs, wants, step, selectors]
                    properties:
                      name: {type: string, description: Of the autoscaler.}
                      share: {type: number, description: What it is to have.}
                      held: {type: number, description: "By its pods, from before they are scheduled until they have gone."}
                      least: {type: number, description: For its minimums.}
                      needs: {type: number, description: "For its objectives, at its present load and acceptance."}
                      wants: {type: number, description: That it would keep if nobody needed them.}
                      step: {type: number, description: For one of its targets.}
                      selectors:
                        description: Of its pods, whose devices stay held if they outlast the autoscaler.
                        type: array
                        items: {type: string}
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
