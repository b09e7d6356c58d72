"""What runs a step on the device: the model runner, sampling, grammars and graphs."""
