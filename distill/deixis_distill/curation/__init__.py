"""Selects a balanced subset of an image pool, by hierarchical k-means."""
