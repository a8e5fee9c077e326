from onnxruntime_ep_amx.cli.options import Model, Revision, Threads


def tune(model: Model, revision: Revision = None, threads: Threads = None) -> None:
    """Find the fastest cache blocking for a model on this CPU. Results do not change."""
    from rich.console import Console
    from rich.progress import track

    from onnxruntime_ep_amx.messages import log
    from onnxruntime_ep_amx.on_demand import exported_folder
    from onnxruntime_ep_amx.running.resources import default_threads
    from onnxruntime_ep_amx.running.runtime import selected_isa
    from onnxruntime_ep_amx.terminal import print_table
    from onnxruntime_ep_amx.tools import tuning

    gemms = track(
        tuning.find_gemms(exported_folder(model, revision=revision)),
        f"Tuning {selected_isa()}",
        console=Console(stderr=True),
    )
    results = [tuning.tune(gemm, threads or default_threads()) for gemm in gemms]
    print_table(
        ["GEMM", "Rows", "Default, ms", "Gain", "Block", "Stays in L1"],
        [
            [
                f"{r.gemm.columns} x {r.gemm.inputs}",
                str(r.gemm.rows),
                f"{r.default_seconds * 1e3:.2f}",
                f"{r.gain - 1:.0%}",
                f"{min(r.blocking.rows, r.gemm.rows)} x {r.blocking.columns} x "
                f"{min(r.blocking.depth, r.gemm.inputs)}",
                "weights" if r.blocking.weights_stay else "activations",
            ]
            for r in results
        ],
    )
    for rows in sorted({r.gemm.rows for r in results}):
        spent = [
            (len(r.gemm.matrices) * r.default_seconds, r.gain)
            for r in results
            if r.gemm.rows == rows
        ]
        gain = sum(seconds for seconds, _ in spent) / sum(seconds / gain for seconds, gain in spent)
        print(f"At {rows} tokens, the GEMMs gain {gain - 1:.1%}.")
    log.info(f"Saved to {tuning.save(results)}, which sessions on this CPU now use.")
