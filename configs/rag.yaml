# A chat model, an embedder and a reranker on a laptop's CPU, for examples/rag.py.
proxy_location: Disabled
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: warmfront
    import_path: cluster.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct  # SmolLM2-1.7B-Instruct answers far better.
      served_model_name: chat
      shared:
        replicas: 1
      engine:
        kv_cache: 256MiB
      models:
        embed: {model: sentence-transformers/all-MiniLM-L6-v2}
        rerank: {model: cross-encoder/ms-marco-MiniLM-L6-v2}
