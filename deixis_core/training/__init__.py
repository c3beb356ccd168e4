"""The training loop that all tasks share, with its optimizers, checkpoints and logs."""
