apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The router's pause before SIGTERM, SPLITFILL_DRAIN_TIMEOUT, and some to spare.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: splitfill
          image: splitfill
          command: [splitfill]
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: SPLITFILL_CLUSTER_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: SPLITFILL_CLUSTER_SECRET
              valueFrom: {secretKeyRef: {name: splitfill, key: cluster-secret}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: splitfill, key: hf-token, optional: true}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
