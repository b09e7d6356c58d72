"""The forward pass over a packed batch: our own for the Llama family, transformers' for others."""
