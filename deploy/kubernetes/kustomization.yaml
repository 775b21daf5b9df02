# Health checks alone: kubectl apply -k deploy/kubernetes. To lend as well, apply lending/. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [health]
