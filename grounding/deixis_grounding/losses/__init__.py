"""The training losses, and the assignment of targets to predictions."""
