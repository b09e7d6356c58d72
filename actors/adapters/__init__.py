"""LoRA adapters: their files, their slots on the device, and their part in a forward pass."""
