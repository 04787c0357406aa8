"""Rounding convolution weights so that their errors cancel (GPTQ; Frantar et al., 2023).

Rounding each weight to the nearest level is most of the error of 7-bit weights. Neighboring
inputs are correlated, so the weights that are rounded later can compensate for the earlier ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

from spwood_train.inference.onnx_network import create_session

_PATCH_COUNT = 8192  # sampled for each convolution, over all tiles
_DAMPING = 0.01  # of the inputs' mean square; keeps the compensation from fitting the sample
_MAX_LEVEL = 64  # of ONNX Runtime's `reduce_range`


def compensate_rounding(
    quantized: onnx.ModelProto, original: onnx.ModelProto, tiles: Sequence[np.ndarray]
) -> None:
    """Round the weights of `quantized` again, in place. Grouped convolutions are left unchanged.

    Args:
        quantized: The result of `quantize_static`, with one scale for each output channel.
        original: Its float32 input.
        tiles: (H, W, C) bytes, on which the convolutions' outputs should change least.
    """
    weights = {tensor.name: tensor for tensor in original.graph.initializer}
    stored = {tensor.name: tensor for tensor in quantized.graph.initializer}
    convolutions = {
        node.input[1]: node
        for node in original.graph.node
        if node.op_type == "Conv"
        and f"{node.input[1]}_quantized" in stored
        and all(attribute.i == 1 for attribute in node.attribute if attribute.name == "group")
    }
    kernel_shapes = {name: tuple(weights[name].dims[2:]) for name in convolutions}
    inputs = {name: node.input[0] for name, node in convolutions.items()}
    for name, patches in _sample_patches(original, inputs, kernel_shapes, tiles).items():
        weight = numpy_helper.to_array(weights[name])
        scales = numpy_helper.to_array(stored[f"{name}_scale"])
        levels = round_weights(
            weight.reshape(len(weight), -1) / scales[:, None], np.vstack(patches)
        )
        tensor = stored[f"{name}_quantized"]
        tensor.CopyFrom(numpy_helper.from_array(levels.reshape(weight.shape), tensor.name))


def round_weights(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return int8 levels near (M, K) `weights`, with a small error in `inputs @ weights.T`."""
    hessian = (inputs.T @ inputs).astype(float)
    hessian[np.diag_indices_from(hessian)] += _DAMPING * hessian.diagonal().mean() or 1
    # With hessian = L @ L.T, the squared error is that of errors @ L, whose column k depends only
    # on the errors from k on. So the weights are rounded from the last to the first.
    factors = np.linalg.cholesky(hessian).T.astype(np.float32, order="C")
    columns = weights.T.astype(np.float32, order="C")
    levels, errors = np.zeros_like(columns), np.zeros_like(columns)
    for index in reversed(range(len(columns))):
        correction = factors[index, index:] @ errors[index:] / factors[index, index]
        levels[index] = np.rint(columns[index] + correction).clip(-_MAX_LEVEL, _MAX_LEVEL)
        errors[index] = columns[index] - levels[index]
    return levels.T.astype(np.int8)


def _sample_patches(
    model: onnx.ModelProto,
    inputs: dict[str, str],
    kernel_shapes: dict[str, tuple[int, ...]],
    tiles: Sequence[np.ndarray],
) -> dict[str, list[np.ndarray]]:
    """Return, by weight name, (N, C * kernel area) random patches of its input on each tile."""
    probed, names = onnx.ModelProto(), sorted(set(inputs.values()))
    probed.CopyFrom(model)
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session, rng = create_session(probed.SerializeToString()), np.random.default_rng(0)
    patches: dict[str, list[np.ndarray]] = {name: [] for name in inputs}
    for tile in tiles:
        values: Any = session.run(names, {"pixels": tile[None]})
        for name, shape in kernel_shapes.items():
            widths = [(0, 0), *((side // 2, side // 2) for side in shape)]
            features = np.pad(values[names.index(inputs[name])][0], widths)
            windows = sliding_window_view(features, shape, (1, 2)).transpose(1, 2, 0, 3, 4)
            indices = rng.permutation(np.prod(windows.shape[:2]))[: _PATCH_COUNT // len(tiles)]
            rows, columns = np.divmod(indices, windows.shape[1])
            patches[name].append(windows[rows, columns].reshape(len(indices), -1))
    return patches
