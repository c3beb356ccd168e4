"""Distillation of a CLIP or SigLIP model into smaller towers, with optional layer freezing."""
