"""Writing an ONNX model with spwood's header and JSON metadata."""

import json
from collections.abc import Mapping
from typing import Any

import onnx

from spwood_train.inference.onnx_network import PRODUCER_NAME

_IR_VERSION = 10


def serialize_model(model: onnx.ModelProto | bytes, metadata: Mapping[str, Any]) -> bytes:
    """Return the content of an ONNX file, with `metadata` added to that of `model`."""
    model = onnx.load_from_string(model) if isinstance(model, bytes) else model
    model.ir_version, model.producer_name = _IR_VERSION, PRODUCER_NAME
    entries = {entry.key: entry.value for entry in model.metadata_props}
    entries |= {key: json.dumps(value) for key, value in metadata.items()}
    onnx.helper.set_model_props(model, entries)
    return model.SerializeToString()
