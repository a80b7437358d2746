# The multi-node overlay, with decode as one group too, and the weights divided among each group's ranks.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splitfill
resources: [../multi-node, ranks.yaml]
patches:
  - target: {kind: Deployment, name: decode}
    options: {allowKindChange: true}
    path: group.yaml
  # Routers talk to rank 0 alone. It tells prefill where the other ranks are.
  - patch: |
      apiVersion: v1
      kind: Service
      metadata: {name: decode}
      spec:
        selector: {apps.kubernetes.io/pod-index: "0"}
  # A group's size is fixed.
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: decode}
configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - SPLITFILL_MODEL=Qwen/Qwen3.5-35B-A3B
      - SPLITFILL_SHARD_WEIGHTS=true
