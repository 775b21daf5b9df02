# GKE admits a pod of this priority outside kube-system only if its namespace has such a quota.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: sublet-node
spec:
  hard: {pods: "10000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
