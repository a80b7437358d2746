# Gives each rank a name before it is ready.
apiVersion: v1
kind: Service
metadata: {name: decode-ranks}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: splitfill, app.kubernetes.io/component: decode}
