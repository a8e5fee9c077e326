"""Scores that depend on distance, as MPNet's and DeBERTa's do, become tables by bucket."""

import numpy as np

from ..constants import Array
from ..probing import Probe, compile_part
from ..rewriting import NotFusable
from .mask import as_square, by_distance, evaluate
from .scores import Grid, Lookup

# For each distance, a row of a table, and that table.
Term = tuple[Array, Array]


def find_index(probe: Probe, index: Grid) -> Array:
    """The row that a lookup takes at each distance."""
    rows = None
    for attended, (array,) in evaluate(probe, [index]):
        length = attended.shape[1]
        rows = by_distance(array, length)[:, 0] if rows is None else rows
        pairs = attended[:, None, None, :] & attended[:, None, :, None]
        if (pairs & (array != as_square(rows, length))).any():
            raise NotFusable("its relative positions are no function of distance", index.value)
    assert rows is not None
    return rows


def lookup_term(probe: Probe, lookup: Lookup, rows: Array, heads: int, factor: float) -> Term:
    """The table is [rows, heads * head_dim]."""
    run = compile_part(probe.graph, [lookup.table])
    tables = []
    for feeds in probe.batches(probe.max_length)[-2:]:
        (table,) = run(feeds)
        table = table.swapaxes(-1, -2) if lookup.tokens_first else table
        if table.ndim < 3 or table.shape[-3] % heads:
            raise NotFusable("its table of relative positions is not split by head", lookup.table)
        tables += list(table.reshape(-1, heads, *table.shape[-2:]))
    if not all(np.array_equal(table, tables[0]) for table in tables):
        raise NotFusable("its table of relative positions depends on the input", lookup.table)
    table = tables[0].swapaxes(0, 1).reshape(tables[0].shape[1], -1) * np.float32(factor)
    # Past the probes, only an index that has reached the table's ends can be taken to stay.
    if len(rows) // 2 + 1 < probe.max_length and {rows[0], rows[-1]} != {0, len(table) - 1}:
        raise NotFusable("its relative positions are not known past the probes", lookup.table)
    return rows, table


def bias_term(bias: Array, heads: int) -> Term:
    table, rows = np.unique(bias, axis=0, return_inverse=True)
    return rows.ravel(), np.broadcast_to(table, (len(table), heads))


def bucket_tables(terms: dict[str, Term]) -> dict[str, Array]:
    """Attention's inputs by name. A bucket is a run of distances over which no term changes."""
    reach = min(len(rows) for rows, _ in terms.values()) // 2
    indices = np.stack(
        [rows[len(rows) // 2 - reach :][: 2 * reach + 1] for rows, _ in terms.values()]
    )
    starts = np.concatenate([[True], (indices[:, 1:] != indices[:, :-1]).any(axis=0)])
    buckets = np.cumsum(starts) - 1
    # Attention clamps the distance, so the runs at both ends can be cut short.
    spare = min(reach, (buckets == 0).sum() - 1, (buckets == buckets[-1]).sum() - 1)
    tables = {
        name: np.ascontiguousarray(table[rows[starts]])
        for (name, (_, table)), rows in zip(terms.items(), indices, strict=True)
    }
    return {"buckets": buckets[spare : len(buckets) - spare].astype(np.int64), **tables}
