apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sublet
resources: [namespace.yaml, quota.yaml, rbac.yaml, policy.yaml, daemonset.yaml]
# A change to these restarts the pods.
configMapGenerator:
  - name: sublet-settings
    literals:
      - SUBLET_HEALTH_MODE=enforce
      - SUBLET_HEALTH_PULSE=true
