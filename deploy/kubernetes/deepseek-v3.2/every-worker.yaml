apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  replicas: 1
  # There is no spare node to roll onto.
  strategy: {type: Recreate}
  progressDeadlineSeconds: 14400
  template:
    spec:
      # As NVIDIA's GPU feature discovery labels a node.
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
      containers:
        - name: splitfill
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          # Four hours to download and load, in which liveness is not asked for: a restart would load it all again.
          startupProbe: {grpc: {service: ""}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 1440}
          # The port is closed between the end of a group's processes and the start of the next.
          livenessProbe: {failureThreshold: 30}
      volumes:
        - {name: shared-memory, emptyDir: {sizeLimit: 32Gi}}
