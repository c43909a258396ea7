# One pool: unsplit servers compute prompts, split ones decode, and a Gateway fronts it.
# The cluster needs the Gateway API and an RDMA device plugin. Change their names here to yours.
apiVersion: serving.afd.dev/v1alpha1
kind: AFDDeployment
metadata:
  name: qwen-prefill
spec:
  model:
    name: Qwen/Qwen3-235B-A22B-FP8
    volume: {persistentVolumeClaim: {claimName: hub-cache}}
  disaggregation: {pool: qwen, phase: prefill}
  connector: {name: none}
  topology:
    attention: {dataParallel: 8}
  engine:
    rdma: {resourceName: rdma/ib}
  autoscaling: {provider: builtin, maxReplicas: 4}
---
apiVersion: serving.afd.dev/v1alpha1
kind: AFDDeployment
metadata:
  name: qwen
spec:
  model:
    name: Qwen/Qwen3-235B-A22B-FP8
    volume: {persistentVolumeClaim: {claimName: hub-cache}}
  disaggregation: {pool: qwen, phase: decode}
  topology:
    ffn: {expertParallel: 8}
  engine:
    rdma: {resourceName: rdma/ib}
  autoscaling:
    provider: builtin
    minReplicas: 4
    maxReplicas: 32
    metric: kvCacheUsage
    sets: {max: 4, secondsPerToken: 0.05}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: models
spec:
  gatewayClassName: istio
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: qwen
spec:
  parentRefs: [{name: models}]
  rules:
    # vLLM's API key guards only some paths, so the others are not routed.
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      backendRefs: [{name: qwen, port: 8000}]
      # A long answer would outlast many gateways' own limit.
      timeouts: {request: 0s}
