apiVersion: apps/v1
kind: Deployment
metadata: {name: decode}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: decode}
    spec:
      containers:
        - name: splitfill
          args: [decode]
          ports:
            - {name: cluster, containerPort: 8004}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
---
# Headless: its name gives routers the address of every ready pod.
apiVersion: v1
kind: Service
metadata: {name: decode}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: decode}
  ports:
    - {name: cluster, port: 8004}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: decode}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
