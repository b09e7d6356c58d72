# For KubeRay 1.5.1 or later: see docs/deployment.md.
# `warmfront check` accepts its Serve config. It has not been applied to a Kubernetes cluster.
# KubeRay itself adds the probes, a /dev/shm in memory, and Ray's token.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmfront
spec:
  # A second Ray cluster would scale by the same Redis keys. So a change to rayClusterConfig, such
  # as a new image, takes effect only once you delete the RayCluster.
  upgradeStrategy: {type: None}
  serveConfigV2: |
    proxy_location: EveryNode  # KubeRay sends traffic only to pods whose Serve proxy answers.
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: warmfront
        import_path: cluster.app:build
        args:
          model: Qwen/Qwen3-8B
          admin_key: env:WARMFRONT_ADMIN_KEY
          metrics_key: env:WARMFRONT_METRICS_KEY
          redis_url: env:WARMFRONT_REDIS_URL
          state_dir: /state
          drain_timeout: 5m  # Keep the workers' two timeouts above it.
          gateway: {replicas: 2, stream_keepalive: 15s}
          engine: {device: cuda, host_cache: 16GB}
          shared:
            replicas: {min: 2, max: 8}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          # Short, since the head is never idle, and no new cluster starts until it has gone.
          terminationGracePeriodSeconds: 90
          securityContext: &user
            runAsUser: 1000
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch  # or each new pod walks through both claims
          volumes: &volumes
            - {name: state, emptyDir: {}}
            - {name: files, persistentVolumeClaim: {claimName: warmfront-files}}  # ReadWriteMany
            - {name: models, persistentVolumeClaim: {claimName: warmfront-models}}  # ReadWriteMany
          containers:
            - name: head
              # The Dockerfile's, where your cluster can pull it. Give each build its own tag, or
              # a pod that starts later may run other code than the rest.
              image: &image registry.example.com/warmfront:0.2.0
              envFrom: &secrets
                - secretRef: {name: warmfront}  # with each variable that the config names by env:
              env:
                - &hub-token
                  name: HF_TOKEN  # for gated and private models
                  valueFrom: {secretKeyRef: {name: huggingface, key: token, optional: true}}
                - &hub-cache {name: HF_HUB_CACHE, value: /models}
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "60"}
              volumeMounts: &mounts
                - {name: state, mountPath: /state}
                - {name: files, mountPath: /state/files}
                - {name: models, mountPath: /models}
              ports:
                - &serve {name: serve, containerPort: 8000}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - &metrics {name: metrics, containerPort: 8080}  # which gateways read for /metrics
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600
            securityContext: *user
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            volumes: *volumes
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                env:
                  - *hub-token
                  - *hub-cache
                  # How long Ray drains after SIGTERM: 4 minutes for successors to start, and
                  # then drain_timeout. Unset, it is 30 s, however long the grace period.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "540"}
                volumeMounts: *mounts
                ports: [*serve, *metrics]
                resources:
                  limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
