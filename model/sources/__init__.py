"""Where a model's files and tensors come from: a folder, the hub, or a seed."""
