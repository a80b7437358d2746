# For KubeRay 1.6 or later, in a namespace that has the Secret of docs/deployment.md.
# The job is `splitfill serve` on the head. Ray's autoscaler adds a worker pod for each group that it asks for.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: splitfill}
spec:
  entrypoint: splitfill serve --ray auto
  submissionMode: HTTPMode
  backoffLimit: 10
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # keeps workers off the head
      template:
        metadata:
          labels: {app.kubernetes.io/name: splitfill-ray, app.kubernetes.io/component: router}
        spec:
          enableServiceLinks: false
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: head
              image: splitfill:cuda
              securityContext: *container-security
              env:
                - {name: SPLITFILL_MODEL, value: Qwen/Qwen3-8B}
                - {name: SPLITFILL_CP, value: "2"}
                - {name: SPLITFILL_DECODE_RANKS, value: "2"}
                - {name: SPLITFILL_SHARD_WEIGHTS, value: "true"}  # slower than whole copies, if those fit a card
                - {name: SPLITFILL_DEVICE, value: cuda}
                - {name: SPLITFILL_HOST, value: 0.0.0.0}
                - name: SPLITFILL_API_KEY
                  valueFrom: {secretKeyRef: {name: splitfill, key: api-key}}
                - &hub-token
                  name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: splitfill, key: hf-token, optional: true}}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9/"}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: provider, mountPath: /home/splitfill/ray_bootstrap_config.yaml, subPath: provider.yaml}
          volumes:
            - {name: provider, configMap: {name: splitfill-ray}}
    workerGroupSpecs:
      - groupName: cards
        replicas: 2
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: {app.kubernetes.io/name: splitfill-ray}
          spec:
            enableServiceLinks: false
            securityContext: *pod-security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: splitfill:cuda
                securityContext: *container-security
                env: [*hub-token]
                resources:
                  # A whole group's cards, or NCCL could not use the links between them.
                  requests: {cpu: "8", memory: 64Gi}
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 2}
---
# Without this file, a head asks the cloud metadata addresses where it is, even with statistics off.
apiVersion: v1
kind: ConfigMap
metadata: {name: splitfill-ray}
data:
  provider.yaml: "provider: {type: local}"
---
apiVersion: v1
kind: Service
metadata: {name: splitfill-ray}
spec:
  selector: {app.kubernetes.io/name: splitfill-ray, app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
