"""Third-party pretrained models: locating them, and loading them without running their code."""
