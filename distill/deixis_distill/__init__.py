"""Distillation of several frozen vision teachers into one student."""
