# One download serves every worker. It needs a storage class that many nodes can write to.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: models}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
