"""Tensor parallelism. The engine's process is rank 0, and the other ranks repeat what it does."""
