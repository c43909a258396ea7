# Seven servers and one set in one NVL72 rack, joined by NVLink. The cluster needs NVIDIA's DRA
# driver. A node offers one IMEX channel, so each pod takes a whole node of 4 GPUs.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: nvl72
spec:
  # With 0, the domain follows the pods as they come and go.
  numNodes: 0
  channel:
    resourceClaimTemplate: {name: nvl72-channel}
---
apiVersion: serving.afd.dev/v1alpha1
kind: AFDDeployment
metadata:
  name: nvl72
spec:
  replicas: 7
  model:
    name: Qwen/Qwen3-235B-A22B-FP8
    # One download for all pods. The claim must allow ReadWriteMany.
    volume: {persistentVolumeClaim: {claimName: hub-cache}}
  topology:
    attention: {dataParallel: 4}
    ffn: {expertParallel: 4}
  # A link that cannot use NVLink is then refused, where auto would fall back to host memory.
  connector:
    options: {transport: nixl-device}
  engine:
    resources:
      requests: {cpu: 64, memory: 512Gi}
      claims: [{name: imex-channel}]
    podTemplate:
      spec:
        resourceClaims:
          - {name: imex-channel, resourceClaimTemplateName: nvl72-channel}
  # Only nodes with one value of this label share an NVLink domain.
  scheduling: {topologyKey: nvidia.com/gpu.clique}
