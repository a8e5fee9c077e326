"""How many times as fast as each rival we are, and how many times we aim to be."""

from bench import machine
from bench.engines import ENGINES, OURS, OURS_INT8, STOCK, STOCK_INT8
from bench.results import Latency, Speedup
from bench.workloads import WORKLOADS, Workload
from onnxruntime_ep_amx.runtime import available_isas

# One text, by kind of CPU. Zen 4 and later multiply bf16 as fast as we multiply int16.
_OVER_FASTEST_PEER = {"amx": 1.5, "avx512": 2.0, "avx512-bf16": 1.1, "avx2": 1.6}
_OVER_FASTEST_PEER_WHEN_MEMORY_BOUND = 1.1
_OVER_STOCK_AT_512_TOKENS = {"amx": 1.8, "avx512": 1.8, "avx512-bf16": 1.8, "avx2": 1.4}
_INT8_OVER_DEFAULT = {"avx512": 1.5, "avx512-bf16": 1.5}
_INT8_OVER_STOCK_INT8 = {"avx512": 1.0, "avx512-bf16": 1.0}
# The part of the work that we skip, as padding or as shared, that must show as speed.
_SAVING_KEPT = 0.9


def cpu_kind(back_end: str) -> str:
    """The key to this CPU's targets. A back end forced below the CPU's best has none."""
    if back_end != available_isas()[0]:
        return "forced"
    return "avx512-bf16" if back_end == "avx512" and machine.has_bf16() else back_end


def speedups(workload: Workload, latencies: list[Latency], kind: str) -> list[Speedup]:
    """Every ratio that the engines at hand allow. Only int8 is compared with int8."""
    batched = {x["engine"]: x for x in latencies if not x["one_at_a_time"]}
    peers = sorted(
        (x for x in latencies if x["engine"] != OURS and ENGINES[x["engine"]].precision != "int8"),
        key=lambda x: x["median"],
    )
    fastest = next((x for x in peers if not x["one_at_a_time"]), None)
    fastest_unpadded = next((x for x in peers if x["one_at_a_time"]), None)
    int8_unpadded = next(
        (x for x in latencies if x["one_at_a_time"] and x["engine"] == STOCK_INT8), None
    )
    over_stock = _OVER_STOCK_AT_512_TOKENS.get(kind) if workload == WORKLOADS["512"] else None
    rivals = [
        (OURS, "the fastest peer", fastest, _over_fastest_peer(workload, kind)),
        (OURS, "the fastest peer, one text at a time", fastest_unpadded, None),
        (OURS, "stock ONNX Runtime", batched.get(STOCK), over_stock),
        (OURS_INT8, "our default", batched.get(OURS), _INT8_OVER_DEFAULT.get(kind)),
        (OURS_INT8, "dynamic int8", batched.get(STOCK_INT8), _INT8_OVER_STOCK_INT8.get(kind)),
        (OURS_INT8, "dynamic int8, one text at a time", int8_unpadded, None),
    ]
    return [
        Speedup(engine=us, over=over, ratio=rival["median"] / batched[us]["median"], target=target)
        for us, over, rival, target in rivals
        if rival and us in batched
    ]


def _over_fastest_peer(workload: Workload, kind: str) -> float | None:
    if kind == "amx" and workload == WORKLOADS["32"]:
        return _OVER_FASTEST_PEER_WHEN_MEMORY_BOUND
    one_text = _OVER_FASTEST_PEER.get(kind)
    if one_text is None or len(workload.lengths) == 1:
        return one_text
    return _SAVING_KEPT * one_text * workload.padded_tokens / workload.distinct_tokens
