"""Scores the predictions of any model. Only `runner` needs torch, and only it and `report` read images."""
