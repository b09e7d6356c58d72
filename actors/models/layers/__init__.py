"""The layers that hold a model's large weights, for our forward pass and transformers' alike."""
