"""File to result: amx.ImageClassifier and amx.ImageEmbedder against transformers on ONNX Runtime.

The peer has the checkpoint's processor, decodes on all its threads, and gets the graph and the
batch size that were fastest in a trial. Each round has new photographs, and all are compared.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.ratios import FEWEST_FOR_AN_INTERVAL, Ratio
from bench.harness.tables import print_table
from bench.harness.timing import interleave
from bench.inputs.image_models import IMAGE_MODELS, ImageModels
from bench.inputs.workloads import list_photos
from bench.peers.engines import Output
from bench.peers.race import errors_against
from onnxruntime_ep_amx.messages import log

Run = Callable[[list[Path]], Output]  # Logits, or vectors.

OURS, PEER = "ours", "transformers on ONNX Runtime"
BATCH_SIZES = (1, 8)


def compare(models: ImageModels, photos: list[Path], count: int, rounds: int) -> list[str]:
    """A row of the table."""
    supply = cycle(photos[index] for index in np.random.default_rng(0).permutation(len(photos)))
    outputs: dict[str, list[Output]] = {OURS: [], PEER: []}

    def turn(process: PausedProcess, files: list[Path]) -> float:
        seconds, output = process.call(_run, files)
        outputs[process.title].append(output)
        return seconds

    with PausedProcess(OURS) as ours, PausedProcess(PEER) as peer:
        trial = list(islice(supply, max(BATCH_SIZES)))
        ours.call(_load, partial(_load_ours, models.our_graph().parent, models.classifies), trial)
        peer.call(_load, _fastest_peer(peer, models, trial), trial)
        contenders = {process.title: partial(turn, process) for process in (ours, peer)}
        timings = interleave(contenders, lambda: list(islice(supply, count)), rounds=rounds)

    results = {name: np.concatenate(parts) for name, parts in outputs.items()}
    error = errors_against(PEER, results, OURS)[OURS]
    actual, expected = results[OURS], results[PEER]
    same = (actual.argmax(1) == expected.argmax(1)).sum()
    return [
        models.name,
        *(f"{count / timings[name].median:.1f}" for name in (PEER, OURS)),
        str(Ratio.of(timings[PEER].seconds, timings[OURS].seconds)),
        f"{error:.2%}",
        f"{same} of {len(actual)}" if models.classifies else "",
    ]


def _fastest_peer(peer: PausedProcess, models: ImageModels, trial: list[Path]) -> Callable[[], Run]:
    seconds: dict[Callable[[], Run], float] = {}
    for graph in models.peer_graphs():
        for size in BATCH_SIZES:
            loader = partial(_load_peer, models.checkpoint(), graph, size)
            peer.call(_load, loader, trial[:size])
            seconds[loader], _ = peer.call(_run, trial)
            log.info(f"{graph.name} in batches of {size}: {seconds[loader]:.2f} s")
    return min(seconds, key=seconds.__getitem__)


# These run in the child processes.

_loaded: Run


def _load(loader: Callable[[], Run], warm_up: list[Path]) -> None:
    global _loaded
    _loaded = loader()
    _loaded(warm_up)


def _run(files: list[Path]) -> tuple[float, Output]:
    start = time.perf_counter()
    output = _loaded(files)
    return time.perf_counter() - start, output


def _load_ours(folder: Path, classifies: bool) -> Run:
    from onnxruntime_ep_amx import ImageClassifier, ImageEmbedder

    if not classifies:
        return ImageEmbedder(folder, threads=machine.THREADS).encode
    predict = ImageClassifier(folder, threads=machine.THREADS).predict
    return lambda files: np.array([[*x.logits.values()] for x in predict(files)], np.float32)


def _load_peer(checkpoint: Path, graph: Path, batch_size: int) -> Run:
    import onnxruntime as ort
    from transformers.image_utils import load_image
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(checkpoint)
    options = ort.SessionOptions()
    options.intra_op_num_threads = machine.THREADS
    session = ort.InferenceSession(graph, options)

    def read(file: Path) -> Any:
        return processor(load_image(str(file)), return_tensors="np")["pixel_values"]

    def run(files: list[Path]) -> Output:
        with ThreadPoolExecutor(machine.THREADS) as pool:
            pixels = np.concatenate(list(pool.map(read, files)))
        batches = np.split(pixels, range(batch_size, len(files), batch_size))
        return np.concatenate([session.run(None, {"pixel_values": x})[0] for x in batches])

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG files")
    parser.add_argument("--models", nargs="+", choices=IMAGE_MODELS, default=list(IMAGE_MODELS))
    parser.add_argument("--count", type=int, default=24, help="of the photographs in a round")
    parser.add_argument("--rounds", type=int, default=FEWEST_FOR_AN_INTERVAL)
    arguments = parser.parse_args()
    photos = list_photos(arguments.photos)
    count, rounds = max(1, arguments.count), max(1, arguments.rounds)
    machine.pin_to_cores()
    print_table(
        f"Images a second, on {machine.setting()}, {rounds} rounds of {count}:",
        ["Model", PEER, "Ours", "Ratio (95% interval)", "Error", "Same label"],
        [compare(ImageModels(name), photos, count, rounds) for name in arguments.models],
    )
