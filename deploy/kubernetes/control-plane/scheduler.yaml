apiVersion: apps/v1
kind: Deployment
metadata:
  name: sublet-scheduler
spec:
  replicas: 2 # a leader and a standby
  selector:
    matchLabels: {app.kubernetes.io/name: sublet-scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sublet-scheduler}
    spec:
      containers:
        - name: sublet
          command: [sublet, scheduler, --config, /etc/sublet/folder/sublet.toml]
          envFrom:
            # For a store on S3: SUBLET_STORAGE_URL and the AWS_ variables.
            - secretRef: {name: sublet-storage, optional: true}
          env:
            - {name: SUBLET_METRICS_HOST, value: 0.0.0.0}
            - {name: SUBLET_AUTH_TOKEN_FILE, value: /etc/sublet/token/token}
          ports:
            - {name: metrics, containerPort: 9879}
            - {name: storage, containerPort: 9883}
          resources:
            requests: {cpu: 250m, memory: 768Mi} # with the storage service
          volumeMounts:
            - {name: folder, mountPath: /etc/sublet/folder, readOnly: true}
            - {name: token, mountPath: /etc/sublet/token, readOnly: true}
      volumes:
        - name: folder
          secret: {secretName: sublet-scheduler, defaultMode: 0440}
        - name: token
          secret: {secretName: sublet-token, defaultMode: 0440}
