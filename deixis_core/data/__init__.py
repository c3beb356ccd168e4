"""Decoding, finding and packing images."""
