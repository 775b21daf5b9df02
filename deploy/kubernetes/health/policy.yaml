# RBAC can only grant "patch any Node". This narrows it to the pod's own Node, and there to Sublet's own taint.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sublet-kube
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-sublet
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:sublet-kube$')
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: Sublet may change only the Node that its pod runs on
      reason: Forbidden
    - expression: >-
        object.spec.?taints.orValue([]).filter(t, t.key != variables.key || t.effect != 'NoSchedule')
        == oldObject.spec.?taints.orValue([]).filter(t, t.key != variables.key || t.effect != 'NoSchedule')
        && object.spec.?unschedulable.orValue(false) == oldObject.spec.?unschedulable.orValue(false)
        && object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({})
      message: Sublet may not change other taints, labels or the cordon
      reason: Forbidden
  variables:
    - {name: key, expression: "'sunk.coreweave.com/zombie-quarantine'"}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sublet-kube
spec:
  policyName: sublet-kube
  validationActions: [Deny]
