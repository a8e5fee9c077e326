"""Text to sparse vector, and to token vectors, against fastembed and sentence-transformers' ONNX.

Run it in the environment that has Optimum: `.venv-optimum/bin/python -m bench retrieval`. The
sentence-transformers that Optimum works with has no multi-vector model. The peers run in fp32, with
their texts sorted by length and the batch size that was fastest in a trial.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.ratios import FEWEST_FOR_AN_INTERVAL, Ratio
from bench.harness.tables import print_table
from bench.harness.timing import interleave, timed
from bench.inputs.retrievers import MULTI_VECTOR, SOURCES, SPARSE, Retriever
from bench.inputs.workloads import read_paragraphs, read_questions
from bench.peers.engines import Output
from bench.peers.race import errors_against

Embed = Callable[[list[str], int], Any]  # Texts, longest first, and a batch size.

OURS, FASTEMBED, SENTENCE_TRANSFORMERS = "ours", "fastembed", "sentence-transformers"
MAX_TOKENS, VOCABULARY = 512, 30_522


class Workload(NamedTuple):
    name: str
    texts: Sequence[str]
    size: int  # In one call.
    batch_sizes: Sequence[int]  # For the peers to try.

    def draw(self, random: np.random.Generator) -> list[str]:
        chosen = random.choice(len(self.texts), min(self.size, len(self.texts)), replace=False)
        return sorted((self.texts[index] for index in chosen), key=len, reverse=True)


def compare(model: Retriever, workloads: Sequence[Workload], rounds: int) -> Iterator[list[str]]:
    peers = model.optimized_graph().parent
    loaders = {
        OURS: partial(_load_ours, model.name, model.our_graph().parent),
        FASTEMBED: partial(_load_fastembed, model.name, peers),
    }
    if model.name == SPARSE:
        loaders[SENTENCE_TRANSFORMERS] = partial(_load_sentence_transformers, peers)
    with ExitStack() as stack:
        libraries = {name: stack.enter_context(PausedProcess(name)) for name in loaders}
        for name, library in libraries.items():
            library.call(_load, loaders[name])
        for workload in workloads:
            for row in _race(libraries, workload, rounds):
                yield [model.name, f"{workload.size} {workload.name}", *row]


def _race(
    libraries: Mapping[str, PausedProcess], workload: Workload, rounds: int
) -> Iterator[list[str]]:
    draw = partial(workload.draw, np.random.default_rng(0))
    trial = draw()
    errors = _check(libraries, trial[:: max(1, len(trial) // 3)])
    sizes = {OURS: 0}
    for name in libraries.keys() - {OURS}:
        seconds = {size: libraries[name].call(_time, size, trial) for size in workload.batch_sizes}
        sizes[name] = min(seconds, key=seconds.__getitem__)
    contenders = {name: partial(x.call, _time, sizes[name]) for name, x in libraries.items()}
    timings = interleave(contenders, draw, rounds=rounds)
    for name, timing in timings.items():
        ratio = "" if name == OURS else str(Ratio.of(timing.seconds, timings[OURS].seconds))
        speed = f"{len(trial) / timing.median:,.1f}"
        yield [name, str(sizes[name] or ""), speed, f"{errors[name]:.2%}", ratio]


def _check(libraries: Mapping[str, PausedProcess], texts: list[str]) -> dict[str, float]:
    """Each library's relative error against fastembed. This also warms them up."""
    numbers = {name: library.call(_numbers, texts) for name, library in libraries.items()}
    return errors_against(FASTEMBED, numbers, OURS)


# These run in the child processes.

_loaded: Embed


def _load(loader: Callable[[], Embed]) -> None:
    global _loaded
    _loaded = loader()


def _time(batch_size: int, texts: list[str]) -> float:
    return timed(partial(_loaded, texts))(batch_size)


def _numbers(texts: list[str]) -> Output:
    """All results as one matrix, with a row for each sparse vector or each token."""
    results = _loaded(texts, len(texts))
    if hasattr(results, "to_dense"):
        return np.asarray(results.to_dense())
    if isinstance(results[0], np.ndarray):
        return np.concatenate(results)
    dense = np.zeros((len(results), VOCABULARY), np.float32)
    for row, vector in zip(dense, results, strict=True):
        row[vector.indices] = vector.values
    return dense


def _load_ours(name: str, folder: Path) -> Embed:
    from onnxruntime_ep_amx import MultiVectorEmbedder, SparseEmbedder

    kind = SparseEmbedder if name == SPARSE else MultiVectorEmbedder
    embedder = kind(folder, threads=machine.THREADS, max_tokens=MAX_TOKENS)
    return lambda texts, _: embedder.encode_document(texts)


def _load_fastembed(name: str, folder: Path) -> Embed:
    """The model's name only chooses the code."""
    from fastembed import LateInteractionTextEmbedding, SparseTextEmbedding

    kind, known_as = {
        SPARSE: (SparseTextEmbedding, "prithivida/Splade_PP_en_v1"),
        MULTI_VECTOR: (LateInteractionTextEmbedding, SOURCES[MULTI_VECTOR]),
    }[name]
    model = kind(known_as, str(folder), machine.THREADS, specific_model_path=str(folder))
    return lambda texts, size: list(model.embed(texts, batch_size=size))


def _load_sentence_transformers(folder: Path) -> Embed:
    import onnxruntime as ort
    import torch
    from sentence_transformers import SparseEncoder

    torch.set_num_threads(machine.THREADS)
    options = ort.SessionOptions()
    options.intra_op_num_threads = machine.THREADS
    arguments = {"provider": "CPUExecutionProvider", "session_options": options}
    model = SparseEncoder(str(folder), device="cpu", backend="onnx", model_kwargs=arguments)
    return lambda texts, size: model.encode(texts, batch_size=size, show_progress_bar=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="a CSV with a column named text")
    parser.add_argument("squad", type=Path, help="a file in SQuAD's format, for its paragraphs")
    parser.add_argument("--models", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--rounds", type=int, default=FEWEST_FOR_AN_INTERVAL)
    arguments = parser.parse_args()
    for path in (arguments.questions, arguments.squad):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    machine.pin_to_cores()
    workloads = [
        Workload("questions", read_questions(arguments.questions), 32, (4, 8, 16, 32)),
        Workload("paragraphs", read_paragraphs(arguments.squad, 240), 8, (1, 2, 8)),
    ]
    rounds = max(1, arguments.rounds)
    print_table(
        f"On {machine.setting()}, over {rounds} rounds:",
        ["Model", "Call", "Library", "Batch size", "Texts a second", "Error", "Our ratio"],
        [row for name in arguments.models for row in compare(Retriever(name), workloads, rounds)],
        names=3,
    )
