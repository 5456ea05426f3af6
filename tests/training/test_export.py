"""A model with the normaliser's layer gives the same numbers in LiteRT and in ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx
from ai_edge_litert.interpreter import Interpreter

from tests.helpers import INF, NAN, close

DATA = np.random.default_rng(0).normal(50, 20, (20, 2)).clip(0, 255)


def by_litert(model, x, folder):
    model.export(str(folder))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    run = Interpreter(model_content=converter.convert()).get_signature_runner("serving_default")
    (result,) = run(**dict.fromkeys(run.get_input_details(), x)).values()
    return result


def by_onnx(model, x, folder):
    spec = [tf.TensorSpec([None, 2], x.dtype, "x")]
    proto, _ = tf2onnx.convert.from_function(tf.function(lambda x: model(x)), spec)
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})[0]


each_runtime = pytest.mark.parametrize("run", [by_litert, by_onnx])


def adapted(line, ours, x, *more, **options):
    layers = ours.StreamingNormalization(**options), *more
    for layer in layers:
        layer.adapt(x, verbose=False)
    return line.Sequential([line.Input([2], dtype=x.dtype.name), *layers])


@each_runtime
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float64"])
def test_input_types(line, ours, run, dtype, tmp_path):
    x = (DATA + (1.8e12 if dtype == "int64" else 0)).astype(dtype)
    close(run(adapted(line, ours, x), x, tmp_path), (x - x.mean(0)) / x.std(0, ddof=1))


def test_float64_far_from_zero_is_never_rounded(line, ours, tmp_path):
    """ONNX computes in float64. LiteRT cannot, and must say so."""
    x = DATA + 1e9
    model = adapted(line, ours, x)
    close(by_onnx(model, x, tmp_path), (x - x.mean(0)) / x.std(0, ddof=1))
    with pytest.raises(Exception, match=r"tf\.Sub.*f64"):
        by_litert(model, x, tmp_path)


@each_runtime
def test_inf_and_nan(line, ours, run, tmp_path):
    model = adapted(line, ours, np.float32(DATA), fill_missing=True)
    close(run(model, np.float32([[INF, NAN], [-INF, 1e9]]), tmp_path), [[10, 0], [-10, 10]])


@each_runtime
def test_there_and_back(line, ours, run, tmp_path):
    x = np.float32(DATA)
    model = adapted(line, ours, x, ours.StreamingNormalization(invert=True))
    close(run(model, x, tmp_path), x)
