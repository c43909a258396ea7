# Two servers and one set, a node of 8 NVIDIA GPUs each, joined by GPUDirect RDMA over RoCE.
# The cluster needs Multus, Whereabouts and the RDMA shared device plugin, and the nodes need
# GPUDirect RDMA. Change the NIC, the address range and the resource's name to yours.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: roce
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "type": "macvlan",
      "master": "ens1f0",
      "ipam": {"type": "whereabouts", "range": "192.168.100.0/24"}
    }
---
apiVersion: serving.afd.dev/v1alpha1
kind: AFDDeployment
metadata:
  name: rdma
spec:
  replicas: 2
  model:
    name: Qwen/Qwen3-235B-A22B-FP8
    # One download for all pods. The claim must allow ReadWriteMany.
    volume: {persistentVolumeClaim: {claimName: hub-cache}}
  topology:
    attention: {dataParallel: 8}
    ffn: {expertParallel: 8}
  engine:
    rdma: {resourceName: rdma/hca_shared_devices_a}
    resources:
      requests: {cpu: 64, memory: 512Gi}
    podTemplate:
      metadata:
        # RoCE needs an address on the RDMA network. Handshakes still use the pod's own.
        annotations: {k8s.v1.cni.cncf.io/networks: roce}
