apiVersion: v1
kind: Service
metadata:
  name: sublet-broker
spec:
  selector: {app.kubernetes.io/name: sublet-broker}
  ports:
    - {name: nats, port: 4222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sublet-broker
spec:
  serviceName: sublet-broker
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: sublet-broker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sublet-broker}
    spec:
      containers:
        - name: sublet
          command: [sublet, broker, /etc/sublet, --store, /var/lib/sublet/store]
          ports:
            - {name: nats, containerPort: 4222}
          readinessProbe:
            tcpSocket: {port: nats}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          volumeMounts:
            - {name: folder, mountPath: /etc/sublet, readOnly: true}
            - {name: store, mountPath: /var/lib/sublet}
      volumes:
        - name: folder
          secret: {secretName: sublet-broker, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
