import numpy as np
import pytest
from onnx import numpy_helper, parser

from spwood_train.deployment import quantization
from spwood_train.inference.onnx_network import create_session


def build_model(channel_count, kernel_size, rng):
    pads = [kernel_size // 2] * 4
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        stem (uint8[1, H, W, {channel_count}] pixels) => (float[1, 2, ?, ?] output) {{
            values = Cast <to = 1> (pixels)
            images = Transpose <perm = [0, 3, 1, 2]> (values)
            features = Conv <strides = [2, 2], dilations = [1, 1], pads = {pads}> (images, w, b)
            activations = Relu (features)
            [head] output = Conv (activations, last)
        }}""")
    shapes = {"w": (8, channel_count, kernel_size, kernel_size), "b": (8,), "last": (2, 8, 1, 1)}
    for name, shape in shapes.items():
        values = rng.normal(0, 300 if name == "b" else 1, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("channel_count", "kernel_size", "expected_shape"),
    [(3, 7, [16, 12, 7, 3]), (5, 7, [16, 20, 7, 3]), (3, 3, [8, 3, 3, 3])],
)
def test_pack_stem_keeps_outputs_exactly(monkeypatch, channel_count, kernel_size, expected_shape):
    rng = np.random.default_rng(0)
    content = build_model(channel_count, kernel_size, rng)
    tiles = rng.integers(256, size=(3, 24, 36, channel_count), dtype=np.uint8)
    packed = quantization.quantize_graph(content, tiles[1:])
    monkeypatch.setattr(quantization, "pack_stem", lambda graph: None)
    plain = quantization.quantize_graph(content, tiles[1:])
    (actual,), (expected,) = (
        create_session(model.SerializeToString()).run(None, {"pixels": tiles[:1]})
        for model in (packed, plain)
    )
    assert expected_shape in [list(tensor.dims) for tensor in packed.graph.initializer]
    assert expected.std() > 0
    assert np.array_equal(actual, expected)
