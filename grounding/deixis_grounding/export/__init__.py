"""Export to ONNX, and inference on ONNX Runtime without torch."""
