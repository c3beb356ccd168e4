"""Shared by all stages: layers, image data, the training loop, configuration and serialization."""
