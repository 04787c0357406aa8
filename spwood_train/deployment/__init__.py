"""The detector as an ONNX model: tracing, int8 quantization, and a run's cache of both."""
