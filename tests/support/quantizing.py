"""Graphs as ONNX Runtime's quantizers and its genai builder publish them."""

import functools

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as n_bits
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model

from tests.support.checkpoints import AWKWARD, VOCAB_SIZE


def padded_batch(seed=0, lengths=(33, 2, 19, 7)):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = np.random.default_rng(seed).integers(5, VOCAB_SIZE, mask.shape)
    return {"input_ids": np.where(mask, ids, 1), "attention_mask": mask.astype(np.int64)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = map(padded_batch, range(1, 9))

    def get_next(self):
        return next(self.batches, None)


def dynamic(**options):
    return functools.partial(quantization.quantize_dynamic, **options)


def static(*operators, **options):
    return lambda source, path: quantization.quantize_static(
        source, path, Calibration(), op_types_to_quantize=list(operators), **options
    )


def blocks(**options):
    def write(source, path):
        config = n_bits.DefaultWeightOnlyQuantConfig(**options)
        quantizer = n_bits.MatMulNBitsQuantizer(onnx.load(source), algo_config=config)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))

    return write


def bnb4(kind):
    def write(source, path):
        quantizer = MatMulBnb4Quantizer(onnx.load(source), getattr(MatMulBnb4Quantizer, kind), 64)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))

    return write


def blocks_then_float16(source, path):
    blocks(block_size=32, is_symmetric=True)(source, path)
    float16(path, path)


def float16(source, path):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def optimized_then_quantized(source, path):
    sizes = AWKWARD["num_attention_heads"], AWKWARD["hidden_size"]
    optimize_model(str(source), "bert", *sizes, opt_level=0).save_model_to_file(str(path))
    quantization.quantize_dynamic(
        path, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT}
    )


def quantized_then_optimized(source, path):
    quantization.quantize_dynamic(source, path, per_channel=True)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(path.read_bytes(), options)


def build_for_genai(checkpoint, folder, precision, *options):
    from onnxruntime_genai.models import builder

    given = None, str(checkpoint), str(folder), precision, "cpu", str(folder / "cache")
    builder.create_model(
        *given, **builder.parse_extra_options(*given, ["hf_token=false", *options])
    )
    return folder / "model.onnx"
