apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      containers:
        # One container has all the group's cards, or NCCL could not use the links between them.
        - name: splitfill
          env:
            # For each rank.
            - {name: OMP_NUM_THREADS, value: "4", valueFrom: null}
          resources:
            requests: {cpu: "8", memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 2}
