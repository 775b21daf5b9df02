apiVersion: v1
kind: Service
metadata:
  name: sublet-gateway
spec:
  selector: {app.kubernetes.io/name: sublet-gateway}
  ports:
    - {name: http, port: 9877}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sublet-gateway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sublet-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sublet-gateway}
    spec:
      containers:
        # Also its user's shell: kubectl -n sublet exec deploy/sublet-gateway -- sublet gpus
        - name: sublet
          command: [sublet, gateway, --config, /etc/sublet/sublet.toml]
          env:
            - {name: SUBLET_GATEWAY_LISTEN, value: "0.0.0.0:9877"}
            - {name: SUBLET_CREDENTIALS, value: /etc/sublet/credentials.json}
          ports:
            - {name: http, containerPort: 9877}
          readinessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          volumeMounts:
            - {name: folder, mountPath: /etc/sublet, readOnly: true}
      volumes:
        - name: folder
          secret: {secretName: sublet-gateway, defaultMode: 0440}
