"""ONNX Runtime's own quantization of a model, to compare accuracy and speed with."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from onnxruntime import quantization

import lowerax


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, name, batches):
        self._feeds = ({name: batch} for batch in batches)

    def get_next(self):
        return next(self._feeds, None)


def onnxruntime_int8(fn, weights, calibration, batch_size, method="MinMax", threads=2):
    """Static, with per-channel int8 weights and the uint8 activations that it is fastest with."""
    batches = np.split(calibration, len(calibration) // batch_size)
    with tempfile.TemporaryDirectory() as folder:
        original, quantized = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        program = lowerax.lower(fn, target="host").program(weights, batches[0])
        program.export(original)
        name = program.graph.inputs[0].name
        quantization.quantize_static(
            original,
            quantized,
            _Batches(name, batches),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            calibrate_method=quantization.CalibrationMethod[method],
        )
        session = session_for(quantized, threads)
    return lambda x: session.run(None, {name: np.asarray(x)})[0]


def session_for(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning after a run would take the cores from whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(path), options)


def onnxruntime_dynamic(fn, weights, inputs, threads=2):
    """Per-channel int8 weights and dynamic activations. The result gives the first output."""
    with tempfile.TemporaryDirectory() as folder:
        original, quantized = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        program = lowerax.lower(fn, target="host").program(weights, *inputs)
        program.export(original)
        quantization.quantize_dynamic(
            original, quantized, op_types_to_quantize=["MatMul"], per_channel=True
        )
        session = session_for(quantized, threads)
    arrays = zip(program.graph.inputs, jax.tree.leaves(inputs), strict=True)
    feeds = {value.name: np.asarray(array) for value, array in arrays}
    return lambda: session.run(None, feeds)[0]


def litert_xnnpack(lowered, weights, x, threads=2):
    """LiteRT's default delegate, on the export of the same quantization."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.tflite")
        lowered.replace(target="x86-64", runtime="xnnpack").program(weights, x).export(path)
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()

    def run(x):
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    return run
