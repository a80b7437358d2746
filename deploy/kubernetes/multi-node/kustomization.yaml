# The gpu overlay, with one prefill group in place of the single ranks: a pod and a card for each rank, on any nodes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splitfill
resources: [../gpu, ranks.yaml]
patches:
  - target: {kind: Deployment, name: prefill}
    options: {allowKindChange: true}
    path: group.yaml
  # Routers talk to rank 0 alone.
  - patch: |
      apiVersion: v1
      kind: Service
      metadata: {name: prefill}
      spec:
        selector: {apps.kubernetes.io/pod-index: "0"}
  # A group's size is fixed.
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: prefill}
