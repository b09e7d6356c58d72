# For a Ray cluster of several GPU machines: see docs/deployment.md.
# `warmfront check` accepts it. It has not been run on GPUs.
proxy_location: Disabled  # The gateways listen themselves, on the nodes that Serve puts them on.
http_options: {host: 0.0.0.0, port: 8000}  # plain HTTP, for a load balancer that ends TLS

applications:
  - name: warmfront
    import_path: cluster.app:build
    args:
      model: Qwen/Qwen3-8B
      admin_key: env:WARMFRONT_ADMIN_KEY
      # metrics_key: env:WARMFRONT_METRICS_KEY  # lets Prometheus read /metrics, and no more
      redis_url: env:WARMFRONT_REDIS_URL
      state_dir: /var/lib/warmfront  # on each node; only its `files` must be shared
      drain_timeout: 10m
      gateway: {replicas: 2, stream_keepalive: 15s}
      engine: {device: cuda, host_cache: 32GB, disk_cache: 200GB}
      shared: {replicas: auto}  # every GPU that no tenant's pool needs
      tenants:
        support: {weight: 3, max_service_tier: priority}
        legal: {isolated: true, replicas: {min: 0, max: 2}}
