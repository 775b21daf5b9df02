apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sublet-node
  namespace: sublet
spec:
  template:
    spec:
      # For the upload of guests' last files. With none to send, the node does not wait.
      terminationGracePeriodSeconds: 900
      containers:
        - name: node
          # NCCL locks memory, and a pod's spec cannot set that limit.
          command: [sh, -c, "ulimit -l unlimited; exec sublet node"]
          env:
            - {name: SUBLET_HARVEST_ENABLED, value: "true"}
            - {name: SUBLET_HARVEST_ALLOW_EXEC, value: "true"}
            - {name: SUBLET_NATS_CREDENTIALS, value: /etc/sublet/credentials.json}
            - {name: SUBLET_GUEST_USER, value: sublet-guest}
          securityContext:
            # The runtime's default profiles forbid the namespaces and mounts of a guest's sandbox.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            capabilities:
              # To start and kill guests under their account, to make and clear their folders, to see what they write, and for ulimit.
              add: [SETUID, SETGID, KILL, CHOWN, DAC_OVERRIDE, FOWNER, SYS_PTRACE, SYS_RESOURCE]
          volumeMounts:
            # Of all the nodes' credentials, the container gets its own.
            - {name: credentials, mountPath: /etc/sublet/credentials.json, subPathExpr: $(NODE_NAME), readOnly: true}
            # The kernel gives a sandbox its own /proc only if the container has one with nothing covered.
            - {name: host-proc, mountPath: /run/host-proc}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: host-proc
          hostPath: {path: /proc, type: Directory}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: credentials
          secret: {secretName: sublet-nodes, defaultMode: 0400}
