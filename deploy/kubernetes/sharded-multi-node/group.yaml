apiVersion: apps/v1
kind: StatefulSet
metadata: {name: decode}
spec:
  replicas: 2  # the same as --decode-ranks
  serviceName: decode-ranks
  # No rank is ready until all have met, and old and new ranks may refuse each other.
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  template:
    spec:
      containers:
        - name: splitfill
          args: [decode, --decode-ranks=2, --leader=decode-0.decode-ranks]
          env:
            - name: SPLITFILL_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
