"""Pools of replicas, and all that is subtle about Ray Serve."""
