# Health checks, the control plane, and lending. docs/kubernetes.md says which Secrets to make first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sublet
resources: [../health, ../control-plane]
patches:
  - path: daemonset.yaml
