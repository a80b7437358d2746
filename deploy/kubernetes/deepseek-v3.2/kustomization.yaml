# NEVER RUN at this size or on a GPU: only its commands have, with a tiny model on a CPU.
# DeepSeek V3.2 in fp8 on two nodes of eight H200s, one for prefill and one for decode.
# A card holds about 105 GB of weights, so H100s are too small.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splitfill
resources: [../sharded]
patches:
  - {path: every-worker.yaml, target: {kind: Deployment, name: "(prefill|decode)"}}
  # The checkpoint has about 690 GB.
  - target: {kind: PersistentVolumeClaim, name: models}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 1Ti}
  # A new pod takes a whole node, and loads for longer than a queue would wait. Set `replicas` instead.
  - target: {kind: HorizontalPodAutoscaler, name: "(prefill|decode)"}
    patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: any}
configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - SPLITFILL_MODEL=deepseek-ai/DeepSeek-V3.2
      - SPLITFILL_CP=8
      - SPLITFILL_DECODE_RANKS=8
      - SPLITFILL_LOCAL_RANKS=8
