apiVersion: v1
kind: Namespace
metadata:
  name: sublet
  labels:
    pod-security.kubernetes.io/enforce: privileged # for hostPID and hostPath
