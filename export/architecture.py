"""What a model computes, and what it calls its tensors. The files in families/ fill this in."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.pooling import PoolingMode
from onnxruntime_ep_amx.export.rotary import Rotary
from onnxruntime_ep_amx.messages import AmxError

Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh"]
Integers = NDArray[np.int64]

# By their names in transformers.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}
MAX_LAYERS = 1024
MAX_TAPS = 8
# What torch.compile, FSDP and activation checkpointing put before whichever module they wrap.
_WRAPPERS = re.compile(r"_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_OLD_NORM_NAMES = {"LayerNorm.gamma": ["LayerNorm.weight"], "LayerNorm.beta": ["LayerNorm.bias"]}


@dataclass(frozen=True)
class Norm:
    kind: Literal["layer", "rms"]
    epsilon: float
    bias: bool = False
    gain_offset: float = 0.0  # Added to the stored gain.


@dataclass(frozen=True)
class NormPlaces:
    """The norms of a sublayer f, by name. It computes sum(x + factor * output(f(input(x))))."""

    input: str | None = None
    output: str | None = None
    sum: str | None = None
    second_sum: str | None = None  # Of that result, and x again.
    factor: str | None = None  # A tensor, with a number for each channel.


@dataclass(frozen=True, kw_only=True)
class Names:
    """transformers' names of the modules, without the family's prefix. None: there is none."""

    words: str
    token_types: str | None = None
    positions: str | None = None
    embedding_norm: str | None = None
    embedding_projection: str | None = None  # After that norm, up to the hidden size.
    final_norm: str | None = None
    lm_head: str | None = None  # Of a causal model.
    masked_heads: tuple[str, ...] = ()  # Of a masked language model. They share the words' table.
    spare: tuple[str, ...] = ()  # Modules that only pretraining uses, or only some heads.

    layers: str  # Followed by a layer's index, and then by the names below.
    qkv: tuple[str, str, str] | str  # One module may hold the rows of all three.
    qk_norms: tuple[str, str] | None = None  # Of each head.
    joint_qk_norms: tuple[str, str] | None = None  # Over all heads together.
    attention_output: str
    attention_norms: NormPlaces
    up: tuple[str, str] | str  # With gating: the gate and then up, or one module for both.
    down: str
    mlp_norms: NormPlaces


@dataclass(frozen=True)
class ShortConvolution:
    """A mixer: C * convolution(B * x), of a projection to those three. Its strings are names."""

    taps: int
    channels: int
    projection: str
    convolution: str
    output: str

    @property
    def inputs(self) -> dict[str, int]:
        return {self.projection: 3 * self.channels}

    @property
    def outputs(self) -> int:
        return self.channels


@dataclass(frozen=True)
class GatedDeltaRule:
    """A mixer with a matrix of state in each value head. docs/operators.md has its formula."""

    taps: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    projections: tuple[str, ...]  # To Q, K and V; to the strengths; the steps; and the gates.
    convolution: str
    log_rates: str
    step_bias: str
    norm: str
    output: str

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise AmxError(
                f"linear_num_key_heads ({self.key_heads}) must divide the {self.value_heads} "
                "value heads"
            )

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def inputs(self) -> dict[str, int]:
        widths = self.channels, self.value_heads, self.value_heads, self.outputs
        return dict(zip(self.projections, widths, strict=True))

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim


Mixer = ShortConvolution | GatedDeltaRule


@dataclass(frozen=True)
class Layer:
    """What may differ between the layers of one model."""

    rotary: Rotary | None = None
    window: int | None = None  # A token sees those that are fewer than this many columns away.
    normed_input: bool = True  # False leaves out the input norm of its attention.
    mixer: Mixer | None = None  # In the place of attention, and with its norms.


@dataclass(frozen=True)
class RelativePositions:
    """Terms that are added to attention's scores, by the bucket of a key's distance."""

    buckets: Callable[[Integers], Integers]  # From the key's column minus the query's.
    count: int
    table: str  # The module with a row for each bucket.
    # The table holds each head's bias. Or else it holds hidden states, from which these modules
    # of each layer make a key for queries to meet and a query for keys to meet.
    is_bias: bool = False
    norm: str | None = None
    keys: str | None = None
    queries: str | None = None


@dataclass(frozen=True)
class Patches:
    """An image's tokens: one of its own, and then one for each patch. Sizes are [height, width]."""

    size: list[int]
    image_size: list[int]  # That which the positions were learned for.
    processor: str  # How the name of its usual image processor starts.
    interpolates: bool = False  # Whether the positions are resized for an image of another size.
    classifies_mean: bool = False  # Whether its head reads the patches' mean too.

    def grid(self, image_size: list[int]) -> list[int]:
        return [side // patch for side, patch in zip(image_size, self.size, strict=True)]

    def tokens(self, image_size: list[int]) -> int:
        rows, columns = self.grid(image_size)
        return 1 + rows * columns


@dataclass(frozen=True)
class Dense:
    name: str
    activation: Activation
    bias: bool = True
    norm: str | None = None  # After the activation.


@dataclass(frozen=True)
class ClassificationHead:
    output: str
    pooling: PoolingMode | None = None  # None labels each token.
    dense: Dense | None = None
    bias: bool = True
    pools_late: bool = False  # After the dense layer, which then takes every token.

    @property
    def modules(self) -> list[str]:
        return [self.dense.name, self.output] if self.dense else [self.output]


@dataclass(frozen=True)
class MaskedHead:
    """A masked language model's. Where the output's weights are absent, they are the words."""

    dense: Dense | None
    output: str
    biases: tuple[str, ...]  # The modules under which the output's bias may be stored, if any.


_SPAN_HEAD = ClassificationHead("qa_outputs")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str  # The config's model_type.
    names: Names
    vocab_size: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    max_length: int  # Of a text, in tokens.
    patches: Patches | None = None  # For images. `names.words` is then the patches' projection.

    token_types: int = 0
    position_pad_id: int | None = None  # Learned positions start after it, and skip such tokens.
    embedding_scale: float = 1.0
    embedding_size: int | None = None  # None: the hidden size.

    layers: Sequence[Layer]
    norm: Norm
    causal: bool = False
    score_divisor: float | None = None  # Scores are divided by its root. None: head_dim.
    relative: RelativePositions | None = None
    alibi_slopes: Sequence[float] = ()  # Each head's scores fall by this times a key's distance.
    # Each query head's rows are followed by those of a sigmoid gate on its result.
    attention_gate: bool = False
    activation: Activation
    gated: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    unbiased_up: bool = False  # Leaves the MLP's bias to its down projection.

    sequence_head: ClassificationHead
    token_head: ClassificationHead
    masked_head: MaskedHead | None = None
    span_head: ClassificationHead = _SPAN_HEAD
    tied: bool = False  # The causal head is the table of words.
    logit_cap: float | None = None  # The causal head's logits are cap * tanh(logits / cap).

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise AmxError(
                f"num_key_value_heads ({self.kv_heads}) must divide the {self.heads} heads"
            )
        if self.head_dim < 1 or self.max_length < 1:
            raise AmxError("The config's hidden_size or max_position_embeddings is too small")


@dataclass(frozen=True)
class Family:
    classes: Mapping[str, str]  # For each model_type, how the names of its classes start.
    prefix: str  # Of the tensors' names, in a checkpoint that has a head.
    describe: Callable[[Config], Architecture]
    # Parts of stored names that transformers replaces. With several, it splits the tensor's rows.
    renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Its checkpoints name code of their own, of which transformers has since taken a copy.
    has_auto_map: bool = False
    # Classes of that code. A checkpoint that names one is of this family, whatever its model_type.
    own_classes: tuple[str, ...] = ()
    # Its checkpoints may hold more than a text model, whose config is then a section of theirs.
    has_text_config: bool = False

    def names_of(self, stored: str) -> list[str]:
        """What `Names` calls a stored tensor or module, or each part of one that is split."""
        name = _WRAPPERS.sub("", stored).removeprefix(f"{self.prefix}.")
        names = [f".{name}."]
        for old, news in {**_OLD_NORM_NAMES, **self.renamed}.items():
            if f".{old}." in names[0]:
                names = [name.replace(f".{old}.", f".{new}.") for name in names for new in news]
        return [name[1:-1] for name in names]


def layer_count(config: Config, key: str = "num_hidden_layers") -> int:
    return config.size(key, most=MAX_LAYERS)


def convolution_taps(config: Config, key: str, default: int) -> int:
    return config.size(key, default, most=MAX_TAPS)


def sliding_layers(config: Config, by_default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer has a window."""
    known = ("full_attention", "sliding_attention")
    kinds = _layer_types(config, known, lambda index: known[by_default(index)])
    return [kind == "sliding_attention" for kind in kinds]


def mixed_layers(
    config: Config, by_type: Mapping[str, Layer | Mixer], by_default: Callable[[int], str]
) -> list[Layer]:
    chosen = [by_type[kind] for kind in _layer_types(config, by_type, by_default)]
    if not any(isinstance(each, Layer) for each in chosen):
        raise AmxError("The config's layer_types hold no full_attention, which is not supported")
    return [each if isinstance(each, Layer) else Layer(mixer=each) for each in chosen]


def _layer_types(
    config: Config, known: Collection[str], by_default: Callable[[int], str]
) -> list[str]:
    """As `layer_types` says, or else by the layer's index."""
    count, kinds = layer_count(config), config.listed("layer_types")
    if not kinds:
        return [by_default(index) for index in range(count)]
    for kind in kinds:
        if not isinstance(kind, str) or kind not in known:
            raise AmxError(f"The config's layer_types hold {kind}, which is not supported")
    if len(kinds) < count:
        raise AmxError(f"The config's layer_types name {len(kinds)} of its {count} layers")
    return kinds[:count]
