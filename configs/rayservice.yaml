# For KubeRay 1.5.1 or later: see docs/deployment.md.
# `warmfront check` accepts its Serve config. It has not been applied to a Kubernetes cluster.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmfront
spec:
  upgradeStrategy: {type: None}  # A second Ray cluster would scale by the same Redis keys.
  serveConfigV2: |
    proxy_location: EveryNode  # KubeRay sends traffic only to pods whose Serve proxy answers.
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: warmfront
        import_path: cluster.app:build
        args:
          model: Qwen/Qwen3-8B
          admin_key: env:WARMFRONT_ADMIN_KEY
          redis_url: env:WARMFRONT_REDIS_URL
          state_dir: /state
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
          securityContext: &user {runAsUser: 1000, fsGroup: 1000}
          volumes: &volumes
            - {name: state, emptyDir: {}}
            - {name: files, persistentVolumeClaim: {claimName: warmfront-files}}  # ReadWriteMany
          containers:
            - name: head
              image: &image warmfront:latest  # the Dockerfile's, where your cluster can pull it
              envFrom: &secrets
                - secretRef: {name: warmfront}  # with the two variables above
              volumeMounts: &mounts
                - {name: state, mountPath: /state}
                - {name: files, mountPath: /state/files}
              ports:
                - {name: serve, containerPort: 8000}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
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
            securityContext: *user
            volumes: *volumes
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                volumeMounts: *mounts
                resources:
                  limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
