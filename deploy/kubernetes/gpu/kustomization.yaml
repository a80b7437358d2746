apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splitfill
resources: [../base, models.yaml]
images:
  - {name: splitfill, newTag: cuda}
patches:
  - {path: every-worker.yaml, target: {kind: Deployment, name: "(prefill|decode)"}}
configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - SPLITFILL_MODEL=Qwen/Qwen3-8B
      - SPLITFILL_DEVICE=cuda
