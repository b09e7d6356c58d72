"""The step loop, the scheduler and the KV cache manager. Nothing here imports torch."""
