# Eight GPUs for several models. These are no values: give the file to `kubectl apply`, in the releases' namespace, and
# install each of them with --set autoscaler.sharedBudget=gpus. See docs/shared-budgets.md.
apiVersion: specpool.io/v1alpha1
kind: GPUBudget
metadata:
  name: gpus
spec:
  devices: 8
