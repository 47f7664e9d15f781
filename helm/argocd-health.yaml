# Argo CD's health checks for specpool's resources. This is a patch, which keeps the ConfigMap's other entries:
#
#   kubectl patch configmap argocd-cm --namespace argocd --type merge --patch-file helm/argocd-health.yaml
data:
  resource.customizations.health.specpool.io_SpeculativeAutoscaler: &check |
    -- Argo CD opens no string library unless it is told to, so this uses none.
    local status = obj.status or {}
    local waiting = {status = "Progressing", message = "Waiting for the operator"}

    -- A budget has many operators, or none, so its status names no generation.
    if obj.kind == "SpeculativeAutoscaler" and status.observedGeneration ~= obj.metadata.generation then
      return waiting
    end

    local passesByItself = {Starting = true, Shrinking = true}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Ready" then
        local health = "Progressing"
        if condition.status == "True" then
          health = "Healthy"
        elseif condition.status == "False" and not passesByItself[condition.reason] then
          health = "Degraded"
        end
        return {status = health, message = condition.reason .. ": " .. condition.message}
      end
    end
    return waiting
  resource.customizations.health.specpool.io_GPUBudget: *check
