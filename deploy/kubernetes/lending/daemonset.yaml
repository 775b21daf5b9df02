apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sublet-node
  namespace: sublet
spec:
  template:
    spec:
      containers:
        - name: node
          env:
            - {name: SUBLET_HARVEST_ENABLED, value: "true"}
            - {name: SUBLET_HARVEST_ALLOW_EXEC, value: "true"}
            - {name: SUBLET_NATS_CREDENTIALS, value: /etc/sublet/credentials.json}
            - {name: SUBLET_GUEST_USER, value: sublet-guest}
            # An unprivileged container cannot make the sandbox's namespaces, so guests share that account.
            - {name: SUBLET_TRUST_GUESTS, value: "true"}
          securityContext:
            capabilities:
              # To start and kill guests under their account, and to make and clear their folders.
              add: [SETUID, SETGID, KILL, CHOWN, DAC_OVERRIDE]
          volumeMounts:
            # Of all the nodes' credentials, the container gets its own.
            - {name: credentials, mountPath: /etc/sublet/credentials.json, subPathExpr: $(NODE_NAME), readOnly: true}
      volumes:
        - name: credentials
          secret: {secretName: sublet-nodes, defaultMode: 0400}
