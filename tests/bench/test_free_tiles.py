"""With free tiles a model runs on the AMX back end, and executes no tile instruction."""

from pathlib import Path

import pytest

import onnxruntime_ep_amx as amx
from bench.kernels.free_tiles import granting_tiles, without_tiles
from tests.emulator.host import counts, run_python

GRAPH = Path(__file__).parents[1] / "models/format_2/embedder/model.onnx"
RUN = """
import sys
from pathlib import Path
from bench.kernels.builds import CALLS, Build, np, time_batches
build = Build(*map(Path, sys.argv[1:]), threads=1)
print(time_batches(build, [CALLS["32"].draw(np.random.default_rng(0), 100)]))
"""


@pytest.mark.skipif("avx2" not in amx.available_isas(), reason="the AMX back end needs AVX2")
def test_only_the_copy_runs_without_tiles(tmp_path):
    library, copy = Path(amx.get_library_path()), tmp_path / "free.so"
    copy.write_bytes(without_tiles(library))
    with pytest.raises(SystemExit, match="no tile instructions"):
        without_tiles(copy)
    variables = granting_tiles(tmp_path)
    real, free = (
        run_python(variables["LD_PRELOAD"], "-c", RUN, each, GRAPH, **variables)
        for each in (library, copy)
    )
    assert (real.returncode, free.returncode) == (0, 0), free.stdout
    assert not counts(free)
    assert counts(real)["multiplies"] or "amx" in amx.available_isas()
