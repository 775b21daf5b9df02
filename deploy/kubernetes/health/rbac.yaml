apiVersion: v1
kind: ServiceAccount
metadata:
  name: sublet-kube
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sublet-kube
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sublet-kube
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sublet-kube}
subjects:
  - {kind: ServiceAccount, name: sublet-kube}
