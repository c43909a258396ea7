# Six nodes of 8 H100s: four attention servers share one FFN set that spans the other two.
# It shows the fields, and is not tuned: ask `afd plan` whether AFD pays at your context length.
apiVersion: serving.afd.dev/v1alpha1
kind: AFDDeployment
metadata:
  name: deepseek-v3
spec:
  replicas: 4
  model:
    name: deepseek-ai/DeepSeek-V3
    maxLength: 32768
    # One download of 690 GB for all pods. The claim must allow ReadWriteMany.
    volume: {persistentVolumeClaim: {claimName: hub-cache}}
    # A Job downloads it first, so that no GPU is held while that lasts.
    prefetch: true
  topology:
    attention: {dataParallel: 8}
    ffn: {expertParallel: 16, pods: 2}
    serversPerSet: 4
    minSets: 1
  engine:
    resources:
      requests: {cpu: 64, memory: 512Gi}
    rdma: {resourceName: rdma/hca}
  # No spare nodes: an update stops a server, or the set, before it starts the next.
  rollout: {maxSurge: 0, maxUnavailable: 1, progressDeadlineSeconds: 7200}
