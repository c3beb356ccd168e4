"""Reading, validating and merging labeled images. Reading JSON does not import torch."""
