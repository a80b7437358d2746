apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splitfill
resources: [../base]
images:
  - {name: splitfill, newTag: cpu}
configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - SPLITFILL_DEVICE=cpu
      # By default a CPU pool goes by the node's free memory, not by the container's limit.
      - SPLITFILL_KV_TOKENS=32768
