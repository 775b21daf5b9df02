apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sublet
resources: [broker.yaml, scheduler.yaml, gateway.yaml]
patches:
  - path: unprivileged.yaml
    target: {kind: Deployment|StatefulSet}
