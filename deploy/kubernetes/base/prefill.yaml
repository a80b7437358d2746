apiVersion: apps/v1
kind: Deployment
metadata: {name: prefill}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prefill}
    spec:
      containers:
        - name: splitfill
          args: [prefill]
          ports:
            - {name: cluster, containerPort: 8003}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
---
# Headless: its name gives routers the address of every ready pod.
apiVersion: v1
kind: Service
metadata: {name: prefill}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: prefill}
  ports:
    - {name: cluster, port: 8003}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: prefill}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
