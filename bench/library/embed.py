"""Text to vector with MiniLM: amx.Embedder against sentence-transformers and fastembed in fp32.

Each library embeds all the questions in one call, in a new order each round. The peers have them
sorted by length, and the batch size that was fastest in a trial.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.ratios import FEWEST_FOR_AN_INTERVAL, Ratio
from bench.harness.tables import print_table
from bench.harness.timing import Timing, interleave, timed
from bench.inputs.models import ENCODERS, Models
from bench.inputs.workloads import read_questions
from bench.peers.engines import Output
from bench.peers.race import errors_against
from onnxruntime_ep_amx.messages import log

Embed = Callable[[list[str], int], Output]  # Texts and a batch size.

MODEL = "minilm"
OURS, REFERENCE, FASTEMBED = "amx.Embedder", "sentence-transformers", "fastembed"
BATCH_SIZES = (16, 32, 64, 128)
TOKENIZING, RUNNING, PYTHON = "Tokenizing", "The model", "Other Python"


def compare(
    texts: list[str], models: Models, batch_sizes: list[int], rounds: int, seconds: float
) -> None:
    loaders = {
        OURS: partial(_load_ours, models.our_graph().parent),
        REFERENCE: partial(_load_sentence_transformers, models.checkpoint()),
        FASTEMBED: partial(_load_fastembed, models.checkpoint(), models.optimized_graph()),
    }
    random = np.random.default_rng(0)

    def shuffled() -> list[str]:
        return [texts[index] for index in random.permutation(len(texts))]

    with ExitStack() as stack:
        libraries = {name: stack.enter_context(PausedProcess(name)) for name in loaders}
        for name, library in libraries.items():
            library.call(_load, loaders[name])
        errors = _check(libraries, texts, batch_sizes[0])
        sizes = {OURS: 0} | {
            name: _best_batch_size(libraries[name], texts, batch_sizes)
            for name in (REFERENCE, FASTEMBED)
        }
        contenders = {name: partial(x.call, _time, sizes[name]) for name, x in libraries.items()}
        timings = interleave(
            contenders, shuffled, rounds=rounds, seconds=seconds, referee=_until_precise
        )
        parts = libraries[OURS].call(_profile, loaders[OURS], shuffled())

    ratios = _ratios(timings)
    print_table(
        f"{len(texts):,} texts on {machine.setting()}, {len(timings[OURS].seconds)} rounds:",
        ["Library", "Batch size", "Texts a second", "Error", "Our ratio (95% interval)"],
        (
            [
                name,
                str(sizes[name] or ""),
                f"{len(texts) / x.median:,.0f}",
                f"{errors[name]:.2%}",
                str(ratios.get(name, "")),
            ]
            for name, x in timings.items()
        ),
    )
    print_table(
        "Where our time goes:",
        ["Part", "ms", "Share"],
        ([part, f"{x * 1e3:,.0f}", f"{x / sum(parts.values()):.1%}"] for part, x in parts.items()),
    )


def _check(
    libraries: Mapping[str, PausedProcess], texts: list[str], batch_size: int
) -> dict[str, float]:
    """Each library's relative error against sentence-transformers. This also warms them up."""
    vectors = {name: x.call(_embed, batch_size, texts) for name, x in libraries.items()}
    return errors_against(REFERENCE, vectors, OURS)


def _best_batch_size(library: PausedProcess, texts: list[str], sizes: list[int]) -> int:
    seconds = {size: library.call(_time, size, texts) for size in sizes}
    log.info(f"{library.title}: {', '.join(f'{x:.2f} s at {n}' for n, x in seconds.items())}")
    return min(seconds, key=seconds.__getitem__)


def _ratios(timings: Mapping[str, Timing]) -> dict[str, Ratio]:
    ours = timings[OURS].seconds
    return {name: Ratio.of(x.seconds, ours) for name, x in timings.items() if name != OURS}


def _until_precise(timings: Mapping[str, Timing]) -> list[str]:
    closest = min(_ratios(timings).values(), key=lambda ratio: ratio.median)
    return [] if closest.is_precise else list(timings)


# These run in the child processes.

_loaded: Embed


def _load(loader: Callable[[], Embed]) -> None:
    global _loaded
    _loaded = loader()


def _embed(batch_size: int, texts: list[str]) -> Output:
    return _loaded(texts, batch_size)


def _time(batch_size: int, texts: list[str]) -> float:
    return timed(partial(_embed, batch_size))(texts)


def _load_ours(folder: Path) -> Embed:
    from onnxruntime_ep_amx import Embedder

    embedder = Embedder(folder, threads=machine.THREADS)
    return lambda texts, _: embedder.encode(texts)


def _load_sentence_transformers(checkpoint: Path) -> Embed:
    """It sorts the texts by length itself."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(machine.THREADS)
    model = SentenceTransformer(str(checkpoint), device="cpu")
    return lambda texts, size: np.asarray(
        model.encode(texts, batch_size=size, show_progress_bar=False)
    )


def _load_fastembed(checkpoint: Path, graph: Path) -> Embed:
    """With the graph from ONNX Runtime's transformer optimizer."""
    from fastembed import TextEmbedding

    with tempfile.TemporaryDirectory() as folder:
        for path in [graph, *checkpoint.glob("*.json")]:
            Path(folder, path.name).symlink_to(path)
        model = TextEmbedding(ENCODERS[MODEL], folder, machine.THREADS, specific_model_path=folder)

    def embed(texts: list[str], size: int) -> Output:
        order = np.argsort([len(text) for text in texts])
        vectors = np.stack(list(model.embed([texts[index] for index in order], batch_size=size)))
        return np.asarray(vectors[np.argsort(order)], np.float32)

    return embed


def _profile(loader: Callable[[], Embed], texts: list[str]) -> dict[str, float]:
    """The seconds in each part of one call. A profiler would slow the Python that it measures."""
    import onnxruntime as ort

    from onnxruntime_ep_amx.text.encoding import Encoder

    seconds: dict[str, float] = defaultdict(float)

    def clocked(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **options)
            seconds[part] += time.perf_counter() - start
            return result

        return call

    with (
        patch.object(Encoder, "encode", clocked(TOKENIZING, Encoder.encode)),
        patch.object(ort.InferenceSession, "run", clocked(RUNNING, ort.InferenceSession.run)),
    ):
        _load(loader)
        _embed(0, texts)
        seconds.clear()
        total = _time(0, texts)
    return {**seconds, PYTHON: total - sum(seconds.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="a CSV with a column named text")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=BATCH_SIZES, help="to try")
    parser.add_argument("--rounds", type=int, default=FEWEST_FOR_AN_INTERVAL, help="the fewest")
    parser.add_argument("--seconds", type=float, default=60, help="if the ratio stays imprecise")
    arguments = parser.parse_args()
    if not arguments.questions.is_file():
        parser.error(f"there is no file {arguments.questions}")
    machine.pin_to_cores()
    texts = read_questions(arguments.questions)
    compare(
        texts, Models(MODEL), arguments.batch_sizes, max(1, arguments.rounds), arguments.seconds
    )
