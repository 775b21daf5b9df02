apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sublet-node
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sublet-node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sublet-node}
    spec:
      serviceAccountName: sublet-kube
      # Only the kube container gets the token: guests run in the other.
      automountServiceAccountToken: false
      enableServiceLinks: false
      runtimeClassName: nvidia
      priorityClassName: system-node-critical
      hostPID: true # or it could not see the owners' processes
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - operator: Exists # its own taint above all
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsUser: 0 # the host's folders belong to root
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: node
          image: sublet:local
          command: [sublet, node]
          envFrom:
            - configMapRef: {name: sublet-settings}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SUBLET_NODE_NAME, value: $(NODE_NAME)}
            # It sees every GPU and requests none, so all stay allocatable.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            - {name: SUBLET_METRICS_HOST, value: 0.0.0.0}
            - {name: SUBLET_PORTS_SENSOR, value: "9090"}
            - {name: SUBLET_AUTH_TOKEN_FILE, value: /etc/sublet/token/token}
          ports:
            - {name: metrics, containerPort: 9090}
            - {name: executor, containerPort: 9875}
          readinessProbe:
            tcpSocket: {port: metrics}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: run, mountPath: /run/sublet}
            - {name: kept, mountPath: /var/lib/sublet}
            - {name: token, mountPath: /etc/sublet/token, readOnly: true}
        - name: kube
          image: sublet:local
          command: [sublet, kube]
          envFrom:
            - configMapRef: {name: sublet-settings}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SUBLET_METRICS_HOST, value: 0.0.0.0}
            - {name: SUBLET_AUTH_TOKEN_FILE, value: /etc/sublet/token/token}
          ports:
            - {name: kube, containerPort: 9880}
          readinessProbe:
            tcpSocket: {port: kube}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: run, mountPath: /run/sublet}
            - {name: token, mountPath: /etc/sublet/token, readOnly: true}
            - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            # The kubelet's record of which pod has which GPU. Without it, any GPU pod claims the whole node,
            # and no pulse can clear a fault on its other GPUs.
            - {name: devices, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
      volumes:
        # Claims and quarantines must outlast the pod.
        - name: run
          hostPath: {path: /run/sublet, type: DirectoryOrCreate}
        - name: kept
          hostPath: {path: /var/lib/sublet, type: DirectoryOrCreate}
        - name: devices
          hostPath: {path: /var/lib/kubelet/device-plugins}
        - name: token
          secret: {secretName: sublet-token, defaultMode: 0400}
        - name: account
          projected:
            defaultMode: 0400
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
