# What the Dockerfile's image serves, unless it is given another config.
proxy_location: Disabled  # The gateways listen themselves.
http_options: {host: 0.0.0.0, port: 8000}

applications:
  - name: warmfront
    import_path: cluster.app:build
    args:
      gateway: {stream_keepalive: 15s}
      admin_key: env:WARMFRONT_ADMIN_KEY
      drain_timeout: 2m   # On one GPU, requests queue while the old replica drains.
