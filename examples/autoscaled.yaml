# 2 to 16 servers by queue length, with a set for every 4 and one to spare, on two node pools.
# `replicas` is left out, so that applying this again does not undo the autoscaler's choice.
apiVersion: serving.afd.dev/v1alpha1
kind: AFDDeployment
metadata:
  name: autoscaled
spec:
  model:
    name: Qwen/Qwen3-30B-A3B
    volume: {persistentVolumeClaim: {claimName: hub-cache}}
  topology:
    ffn: {expertParallel: 4, pods: 2}
    serversPerSet: 4
    spareSets: 1
  engine:
    resources:
      requests: {cpu: 8, memory: 64Gi}
    rdma: {resourceName: rdma/hca}
  attention:
    podTemplate: {spec: {nodeSelector: {pool: attention}}}
  ffn:
    podTemplate: {spec: {nodeSelector: {pool: experts}}}
  scheduling: {gang: kueue, queue: serving, topologyKey: topology.kubernetes.io/zone}
  service:
    inferencePool: {endpointPicker: {name: endpoint-picker}}
  autoscaling:
    provider: keda
    minReplicas: 2
    maxReplicas: 16
    prometheusAddress: http://prometheus.monitoring.svc:9090
