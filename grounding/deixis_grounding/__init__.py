"""Grounding: the heads that predict boxes, masks and scores, with their training, inference and evaluation."""
