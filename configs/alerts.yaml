# Prometheus alert rules. The thresholds are starting points: set them from your own traffic.
groups:
  - name: warmfront
    rules:
      - alert: WarmfrontSilent
        expr: absent(ray_warmfront_redis_up)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The supervisor reports nothing: the cluster or its scraping is down."}

      - alert: WarmfrontRedisAway
        expr: max(ray_warmfront_redis_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Redis is away. Generation goes on, but jobs and admin changes don't."}

      - alert: WarmfrontRedisRefusesWrites
        expr: max(ray_warmfront_redis_writable) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Redis refuses writes, so no job, usage or admin change is stored. `warmfront status` says why."}

      - alert: WarmfrontRequestsFailing
        expr: >
          sum by (model, pool) (rate(ray_warmfront_requests_total{outcome="failed"}[5m]))
          / sum by (model, pool) (rate(ray_warmfront_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} in {{ $labels.pool }} fail."

      - alert: WarmfrontPoolShort
        expr: >
          max by (model, pool) (ray_warmfront_replicas_ready)
          < max by (model, pool) (ray_warmfront_replicas_target)
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pool }} is under its target. `warmfront status` says why."}

      - alert: WarmfrontLosingReplicas
        expr: sum by (model, pool) (rate(ray_warmfront_resumes_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests to {{ $labels.pool }} keep losing their replicas."}

      - alert: WarmfrontSlowFirstToken
        expr: >
          histogram_quantile(0.9,
            sum by (le, model, tenant) (rate(ray_warmfront_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} waits {{ $value | humanizeDuration }} for {{ $labels.model }} at p90."

      - alert: WarmfrontSlowEmbeddings
        expr: >
          histogram_quantile(0.9,
            sum by (le, model, tenant) (rate(ray_warmfront_request_seconds_bucket[5m]))) > 10
          and on (model) rate(ray_warmfront_inputs_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} takes {{ $value | humanizeDuration }} to answer {{ $labels.tenant }} at p90."

      - alert: WarmfrontCacheTooSmall
        expr: sum by (pool) (rate(ray_warmfront_pauses_total[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pool }} keeps pausing requests to make room for others."}

      - alert: WarmfrontTenantLimited
        expr: sum by (tenant, limit) (rate(ray_warmfront_limited_total[5m])) > 0.1
        for: 15m
        labels: {severity: info}
        annotations: {summary: "{{ $labels.tenant }} keeps running into its {{ $labels.limit }}."}
