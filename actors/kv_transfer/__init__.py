"""KV off the device: offloading it, loading it back, and passing it between replicas."""
