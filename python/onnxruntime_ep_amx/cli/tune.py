from onnxruntime_ep_amx.cli.options import Folder, Threads


def tune(folder: Folder, threads: Threads = None) -> None:
    """Find the fastest cache blocking for a model on this CPU. Results do not change."""
    from rich.console import Console
    from rich.progress import track

    from onnxruntime_ep_amx import tuning
    from onnxruntime_ep_amx.messages import notice
    from onnxruntime_ep_amx.runtime import selected_isa
    from onnxruntime_ep_amx.sessions import default_threads
    from onnxruntime_ep_amx.terminal import print_table

    products = track(
        tuning.find_products(folder), f"Tuning {selected_isa()}", console=Console(stderr=True)
    )
    results = [tuning.tune(product, threads or default_threads()) for product in products]
    print_table(
        ["Product", "Rows", "Default, ms", "Gain", "Block", "Stays in L1"],
        [
            [
                f"{r.product.columns} x {r.product.inputs}",
                str(r.product.rows),
                f"{r.default_seconds * 1e3:.2f}",
                f"{r.gain - 1:.0%}",
                f"{min(r.blocking.rows, r.product.rows)} x {r.blocking.columns} x "
                f"{min(r.blocking.depth, r.product.inputs)}",
                "weights" if r.blocking.weights_stay else "activations",
            ]
            for r in results
        ],
    )
    for rows in sorted({r.product.rows for r in results}):
        spent = [
            (len(r.product.matrices) * r.default_seconds, r.gain)
            for r in results
            if r.product.rows == rows
        ]
        gain = sum(seconds for seconds, _ in spent) / sum(seconds / gain for seconds, gain in spent)
        print(f"At {rows} tokens, the products gain {gain - 1:.1%}.")
    notice(f"Saved to {tuning.save(results)}, which sessions on this CPU now use.")
