"""Pseudo-labels a directory of images, in the formats that training and labeling tools read."""
