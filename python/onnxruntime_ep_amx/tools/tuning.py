"""Search the cache blocking of a model's GEMMs, and save the best for this CPU."""

import itertools
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import MODEL_FILE
from onnxruntime_ep_amx.stored.onnx_files import load_model

Packed = NDArray[np.uint8]

NR = 32  # the columns of one call of the micro-kernel
# A turn multiplies about this many rows, so that short GEMMs are timed more often.
ROWS_IN_A_TURN = 256
SEARCH_TURNS = 5
FINAL_TURNS = 21
# Anything closer is within the noise of a shared machine, and the default stays.
LEAST_GAIN = 1.02


class Blocking(NamedTuple):
    rows: int
    columns: int
    depth: int
    weights_stay: bool


@dataclass(frozen=True)
class Gemm:
    """One shape at one number of rows, with every layer's weights of that shape."""

    columns: int
    inputs: int
    rows: int
    matrices: Sequence[Packed]


@dataclass(frozen=True)
class Tuned:
    gemm: Gemm
    blocking: Blocking
    default_seconds: float
    gain: float


def find_gemms(folder: Path) -> list[Gemm]:
    by_shape = defaultdict(list)
    for node in load_model(folder / MODEL_FILE).graph:
        for value in node.inputs if node.domain == _native.DOMAIN else ():
            if value and value.const_value is not None and value.dtype == ir.DataType.UINT8:
                packed = value.const_value.numpy()
                try:
                    by_shape[_native.describe_weights(packed)].append(packed)
                except ValueError as error:
                    raise AmxError(f"Cannot tune {folder}: {error}") from error
    if not by_shape:
        raise AmxError(f"{folder} has no packed weights to tune: it is not a fused model")
    return [
        Gemm(columns, inputs, rows, matrices)
        for (columns, inputs, _), matrices in by_shape.items()
        for rows in _native.TUNED_ROWS
    ]


def tune(gemm: Gemm, threads: int) -> Tuned:
    """Try the other loop order, then each size in turn; the winner must beat the default anew."""
    race = _Race(gemm, threads)
    default = best = Blocking(*_native.default_blocking(gemm.matrices[0], gemm.rows))
    for rivals in (_other_order, _other_columns, _other_depths, _other_rows):
        gains = race.gains(best, [*rivals(best, gemm)], SEARCH_TURNS)
        winner = max(gains, key=gains.__getitem__)
        if gains[winner] > LEAST_GAIN:
            best = winner
    gain = race.gains(default, [best], FINAL_TURNS)[best]
    seconds = statistics.median(race.seconds(default) for _ in range(SEARCH_TURNS))
    return (
        Tuned(gemm, best, seconds, gain) if gain > LEAST_GAIN else Tuned(gemm, default, seconds, 1)
    )


def save(results: Sequence[Tuned]) -> Path:
    """Add to this CPU's tuning file, in one step, since sessions may be reading it."""
    text = _native.updated_tuning([(r.gemm.matrices[0], r.gemm.rows, r.blocking) for r in results])
    path = _native.tuning_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        staged = Path(folder, path.name)
        staged.write_text(text, encoding="utf-8")
        staged.replace(path)
    return path


def _other_order(blocking: Blocking, gemm: Gemm) -> Iterator[Blocking]:
    # The orders like different depths, so one depth would be no fair trial.
    return _other_depths(blocking._replace(weights_stay=not blocking.weights_stay), gemm)


def _other_columns(blocking: Blocking, _: Gemm) -> Iterator[Blocking]:
    return (blocking._replace(columns=panels * NR) for panels in (1, 2, 4, 8))


def _other_depths(blocking: Blocking, gemm: Gemm) -> Iterator[Blocking]:
    depths = [depth for depth in (256, 512, 1024) if depth < gemm.inputs]
    return (blocking._replace(depth=depth) for depth in (*depths, gemm.inputs))


def _other_rows(blocking: Blocking, gemm: Gemm) -> Iterator[Blocking]:
    parts = [gemm.rows // count for count in (2, 4, 8) if gemm.rows // count >= 64]
    return (blocking._replace(rows=rows) for rows in (_native.SLAB_ROWS, *parts))


class _Race:
    """Times blockings in turns. It goes through the layers, so that weights come from memory."""

    def __init__(self, gemm: Gemm, threads: int) -> None:
        self._x = np.random.default_rng(0).standard_normal(
            (gemm.rows, gemm.inputs), dtype=np.float32
        )
        self._layers = itertools.cycle(gemm.matrices)
        self._count = max(2, ROWS_IN_A_TURN // gemm.rows)
        self._threads = threads
        _native.time_products(self._x[:1], gemm.matrices, threads)  # Maps their pages.

    def seconds(self, blocking: Blocking) -> float:
        matrices = list(itertools.islice(self._layers, self._count))
        # The first GEMM also pays for a new thread's working memory.
        return statistics.mean(
            _native.time_products(self._x, matrices, self._threads, blocking)[0][1:]
        )

    def gains(self, holder: Blocking, rivals: list[Blocking], turns: int) -> dict[Blocking, float]:
        """Each rival's speed over the holder's. Ratios within a turn cancel the machine's drift."""
        rivals = [rival for rival in rivals if rival != holder]
        ratios: dict[Blocking, list[float]] = {rival: [] for rival in rivals}
        for _ in range(turns if rivals else 0):
            held = self.seconds(holder)
            for rival in rivals:
                ratios[rival].append(held / self.seconds(rival))
        return {holder: 1.0} | {rival: statistics.median(turn) for rival, turn in ratios.items()}
