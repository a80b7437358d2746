apiVersion: apps/v1
kind: StatefulSet
metadata: {name: prefill}
spec:
  replicas: 4  # the same as --cp
  serviceName: ranks
  # No rank is ready until all have met, and old and new ranks may refuse each other.
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  template:
    spec:
      containers:
        - name: splitfill
          args: [prefill, --cp=4, --leader=prefill-0.ranks]
          env:
            - name: SPLITFILL_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
