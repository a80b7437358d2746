# The gpu overlay, for a model larger than a card. Each pod is a whole group, whose ranks divide the weights.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splitfill
resources: [../gpu]
patches:
  - {path: every-worker.yaml, target: {kind: Deployment, name: "(prefill|decode)"}}
  # 64 sequences for each rank.
  - target: {kind: HorizontalPodAutoscaler, name: decode}
    patch: |
      - {op: replace, path: /spec/metrics/0/external/target/averageValue, value: "128"}
configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - SPLITFILL_MODEL=Qwen/Qwen3.5-35B-A3B
      - SPLITFILL_SHARD_WEIGHTS=true
      # These three are the cards of a pod, in every-worker.yaml.
      - SPLITFILL_CP=2
      - SPLITFILL_DECODE_RANKS=2
      - SPLITFILL_LOCAL_RANKS=2
