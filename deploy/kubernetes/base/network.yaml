# Any port between our own pods: each decode rank has one, and gloo and NCCL choose theirs and check no secret.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: services}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: splitfill}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: splitfill}
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: splitfill}
    # DNS, and the model hub.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}, {port: 443, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: clients}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: router}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {splitfill-client: "true"}
      ports: [{port: http}, {port: grpc}]
