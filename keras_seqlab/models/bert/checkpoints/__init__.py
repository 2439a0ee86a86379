"""Checkpoints in the layout of `transformers`: config.json beside safetensors files."""
