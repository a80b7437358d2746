# The queue depths come from the routers' /metrics, by the rules in ../prometheus-adapter.yaml.
# Without them, the workers stay at minReplicas.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: prefill}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: prefill}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: splitfill_queue_depth
          selector: {matchLabels: {role: prefill}}
        target: {type: AverageValue, averageValue: "32"}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: decode}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: decode}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: splitfill_queue_depth
          selector: {matchLabels: {role: decode}}
        target: {type: AverageValue, averageValue: "64"}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: router}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: router}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
