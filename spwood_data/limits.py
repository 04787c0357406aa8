"""Limits on input size. Each lies far above real use; docs/formats.md states them."""

MAX_COORDINATE = 1e7  # pixels
MAX_LABEL_FILE_BYTES = 1 << 30
MAX_PIXELS = 1 << 30  # 32,768 per side; also OpenCV's limit
MAX_TIFF_PIXELS = 1 << 38  # 524,288 per side, if read by window
