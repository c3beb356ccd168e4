"""Adds model-predicted labels to training images: attributes, regions, absent nouns, masks and caption phrases."""
