apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      containers:
        - name: splitfill
          env:
            # Clear of the decode ranks' ports, which count up from 8004.
            - {name: SPLITFILL_HEALTH_PORT, value: "8200"}
            # A pod without a CPU limit would count the node's cores.
            - name: OMP_NUM_THREADS
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
          # "live" answers while the weights download and load, so a slow start needs no allowance.
          startupProbe: {grpc: {port: 8200, service: live}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {grpc: {port: 8200, service: live}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {grpc: {port: 8200}, periodSeconds: 2, timeoutSeconds: 5}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # NCCL needs more than a container's 64 MiB.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
