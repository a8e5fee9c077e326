"""The frequencies of a rotary embedding, from a config's RoPE parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.tensors import Floats
from onnxruntime_ep_amx.messages import AmxError


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Floats  # One for each pair among a head's first channels, which may be all.
    magnitude: float = 1.0  # Multiplies those channels of both the queries and the keys.

    def over_whole_head(self, head_dim: int) -> tuple["Rotary", NDArray[np.intp], Floats]:
        """The same as one that pairs a head's halves, in which the other pairs have frequency 0.

        That takes the channels in another order, and each times a factor, which are returned too.
        """
        pairs = len(self.frequencies)
        turned, still = np.arange(2 * pairs), np.arange(2 * pairs, head_dim)
        order = np.hstack([turned.reshape(2, -1), still.reshape(2, -1)]).ravel()
        factors = np.where(order < 2 * pairs, self.magnitude, 1).astype(np.float32)
        return Rotary(np.pad(self.frequencies, (0, head_dim // 2 - pairs))), order, factors


def read_rotary(config: Config, head_dim: int, theta: float = 10_000.0) -> Rotary:
    """For a family whose layers all rotate alike."""
    # Older configs spell rope_parameters as rope_theta and rope_scaling.
    parameters = config.section("rope_scaling") or config.section("rope_parameters")
    return _rotary(config, parameters, head_dim, config.positive("rope_theta", theta))


def read_partial_rotary(config: Config, head_dim: int, share: float) -> Rotary:
    """For a family that rotates only that `share` of each head, unless its config names another."""
    parameters = config.section("rope_scaling") or config.section("rope_parameters")
    share = Config({**config.stored, **parameters}).positive("partial_rotary_factor", share)
    size = int(head_dim * share)
    if not 0 < size <= head_dim or size % 2 or head_dim % 2:
        raise AmxError(
            f"partial_rotary_factor ({share}) must leave an even part of an even head_dim "
            f"({head_dim})"
        )
    whole = parameters | {"partial_rotary_factor": 1}
    return _rotary(config, whole, size, config.positive("rope_theta", 10_000.0))


def read_rotary_of(
    config: Config, layer_type: str, head_dim: int, theta: float, scaled: bool = True
) -> Rotary:
    """For a family with parameters for each type of layer. If `scaled`, rope_scaling applies."""
    by_type = Config(config.section("rope_parameters"))
    by_type.only(rope_type=None, rope_theta=None)
    scaling = config.section("rope_scaling") if scaled else {}
    return _rotary(config, by_type.section(layer_type) | scaling, head_dim, theta)


def _rotary(config: Config, parameters: Mapping[str, Any], head_dim: int, theta: float) -> Rotary:
    if any(isinstance(value, dict) for value in parameters.values()):
        raise AmxError(f"These rope_parameters are not supported: {parameters}")
    if head_dim % 2:
        raise AmxError(f"head_dim must be even, not {head_dim}")
    rope = Config({**config.stored, "rope_theta": None, **parameters})
    rope.only(partial_rotary_factor=1)
    theta = rope.positive("rope_theta", theta)

    # Rounded to float32 at the same steps as in transformers, whose rounding the model has learnt.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    frequencies = np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))
    scale = rope.choice("rope_type", _SCALINGS, Config(parameters).get("type", "default"))
    return scale(rope, frequencies, theta)


def _llama3(rope: Config, frequencies: Floats, theta: float) -> Rotary:
    turns = frequencies * _original_length(rope) / (2 * math.pi)
    slow, fast = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    return Rotary(
        _stretch(frequencies, rope.positive("factor"), np.interp(turns, [slow, fast], [0, 1]))
    )


def _yarn(rope: Config, frequencies: Floats, theta: float) -> Rotary:
    length, pairs = _original_length(rope), len(frequencies)
    factor = rope.positive("factor", rope.size("max_position_embeddings", length) / length)
    if theta <= 1:
        raise AmxError(f"YaRN needs a rope_theta above 1, not {theta}")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(length / (times * 2 * math.pi)) / math.log(theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast = pair_that_turns(rope.positive("beta_fast", 32))
    slow = pair_that_turns(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - fast) / (slow - fast or 0.001), 0, 1)

    usual = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = magnitude(rope.positive("mscale")) / magnitude(rope.positive("mscale_all_dim"))
    return Rotary(_stretch(frequencies, factor, kept), rope.positive("attention_factor", usual))


def _original_length(rope: Config) -> int:
    return rope.size("original_max_position_embeddings", rope.get("max_position_embeddings"))


def _stretch(frequencies: Floats, factor: float, kept: Any) -> Floats:
    """Waves that turn often within the original context are `kept`, and slow ones stretched."""
    return np.asarray(frequencies * (kept + (1 - kept) / factor), np.float32)


_SCALINGS: dict[str, Callable[[Config, Floats, float], Rotary]] = {
    "default": lambda rope, frequencies, theta: Rotary(frequencies),
    "linear": lambda rope, frequencies, theta: Rotary(frequencies / rope.positive("factor")),
    "llama3": _llama3,
    "yarn": _yarn,
}
