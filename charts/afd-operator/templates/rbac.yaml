{{- if .Values.rbac.create }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "afd.clusterName" . }}
  labels: {{- include "afd.labels" . | nindent 4 }}
rules:
  - apiGroups: [serving.afd.dev]
    resources: [afddeployments]
    verbs: [list, watch]
  - apiGroups: [serving.afd.dev]
    resources: [afddeployments/status, afddeployments/scale]
    verbs: [patch]
  # Some clusters ask for this before an object may name a deployment as its owner.
  - apiGroups: [serving.afd.dev]
    resources: [afddeployments/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, delete]
  # A crashed worker's error is further up in the log than the part that the pod's status holds.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  {{- range $group, $resource := dict "" "services" "policy" "poddisruptionbudgets" "networking.k8s.io" "networkpolicies" "autoscaling" "horizontalpodautoscalers" }}
  - apiGroups: [{{ quote $group }}]
    resources: [{{ $resource }}]
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
  {{- range $group, $resource := dict "keda.sh" "scaledobjects" "inference.networking.k8s.io" "inferencepools" }}
  - apiGroups: [{{ $group }}]
    resources: [{{ $resource }}]
    verbs: [get, list, create, patch, delete]
  {{- end }}
  {{- range $group, $resource := dict "scheduling.volcano.sh" "podgroups" "scheduling.x-k8s.io" "podgroups" "scheduling.run.ai" "podgroups" "" "podtemplates" "autoscaling.x-k8s.io" "provisioningrequests" "resource.k8s.io" "resourceclaimtemplates" "batch" "jobs" }}
  - apiGroups: [{{ quote $group }}]
    resources: [{{ $resource }}]
    verbs: [get, list, create, delete]
  {{- end }}
  # Kueue holds a group's quota until its Workload is deleted.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list, delete]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list, create, delete]
  # It makes each deployment's link secret, and can read neither that nor any other.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
{{- $name := include "afd.clusterName" . }}
{{- /* The same rules either way: a RoleBinding confines them to its namespace. */}}
{{- range .Values.watchNamespaces | default (list "") }}
---
{{ include "afd.binding" (list $ "ClusterRole" $name .) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "afd.labels" . | nindent 4 }}
rules:
  # The right to create cannot be limited to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "afd.name" . }}]
    verbs: [get, update]
---
{{ include "afd.binding" (list . "Role" (print $name "-lease") .Release.Namespace) }}
{{- if .Values.watchNodes }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-nodes
  labels: {{- include "afd.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
{{ include "afd.binding" (list . "ClusterRole" (print $name "-nodes") "") }}
{{- end }}
{{- end }}
