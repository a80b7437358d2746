# Apply one of the overlays beside it, not this. docs/deployment.md has the Secret that they need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splitfill
labels:
  - pairs: {app.kubernetes.io/name: splitfill}
    includeSelectors: true
resources:
  - namespace.yaml
  - router.yaml
  - prefill.yaml
  - decode.yaml
  - autoscaling.yaml
  - network.yaml
patches:
  - {path: every-pod.yaml, target: {kind: Deployment}}
  - {path: every-worker.yaml, target: {kind: Deployment, name: "(prefill|decode)"}}
configMapGenerator:
  - name: settings
    literals:
      - SPLITFILL_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - SPLITFILL_DRAIN_TIMEOUT=60
      - HF_HOME=/models
      - HOME=/tmp
