# An ordinary Ray Serve config. docs/configuration.md lists every key of `args`; all are optional.
proxy_location: Disabled  # The gateways listen themselves, which is faster than Serve's proxy.
http_options:
  host: 127.0.0.1  # Set `admin_key` before listening on any other address.
  port: 8000

applications:
  - name: warmfront
    import_path: cluster.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      chat_template: chatml-tools.jinja  # SmolLM2's own has no tools. Remove it for other models.
      state_dir: .warmfront
      gateway:
        stream_keepalive: 15s  # so that no proxy drops a stream that is waiting
      routing:
        profile: warmest
      shared:
        replicas: auto
      tenants:
        acme: {api_keys: [], replicas: 0}
