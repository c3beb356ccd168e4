"""Linear and normalization layers."""
