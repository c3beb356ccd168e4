"""Inference: image -> processor -> model -> post-processing -> prediction. An ONNX export runs it without torch."""
