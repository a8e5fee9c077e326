"""`python -m bench NAME ...` runs one benchmark, and `NAME -h` lists its flags."""

import argparse
import sys
from importlib import import_module

# Only the chosen one is imported, as each needs other libraries.
MODULES = {
    "compare": "peers.compare",
    "report": "peers.report",
    "gemm": "kernels.gemm",
    "attention": "kernels.attention",
    "builds": "kernels.builds",
    "shares": "kernels.shares",
    "free-tiles": "kernels.free_tiles",
    "tiles": "kernels.tiles",
    "generate": "generation.generate",
    "hybrids": "generation.hybrids",
    "quoting": "generation.quoting",
    "structured": "generation.structured",
    "greedy": "generation.greedy",
    "int4": "generation.int4",
    "prefix-cache": "generation.prefix_cache",
    "embed": "library.embed",
    "labels": "library.labels",
    "answers": "library.answers",
    "chunks": "library.chunks",
    "retrieval": "library.retrieval",
    "files": "library.files",
    "footprint": "library.footprint",
    "dropin": "integration.dropin",
    "published": "integration.published",
    "images": "library.images",
    "towers": "integration.towers",
    "provider": "integration.provider",
    "serve": "server.throughput",
    "serve-fairness": "server.fairness",
    "serve-sharing": "server.sharing",
    "serve-memory": "server.memory",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("name", choices=MODULES, metavar="NAME", help="%(choices)s")
    name = parser.parse_args(sys.argv[1:2]).name
    sys.argv[:2] = [f"{parser.prog} {name}"]
    import_module(f"bench.{MODULES[name]}").main()


if __name__ == "__main__":
    main()
