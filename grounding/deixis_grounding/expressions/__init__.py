"""Generates and samples the training texts of an image from its annotations."""
