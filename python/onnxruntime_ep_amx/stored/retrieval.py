"""The manifest's `settings` for sparse and multi-vector embedders."""

from dataclasses import dataclass, field
from typing import Literal

# What a text is used as. sentence-transformers' `encode` takes it as neither of the first two.
Role = Literal["query", "document", "text"]


@dataclass(frozen=True, kw_only=True)
class RoleSettings:
    lengths: dict[Role, int] = field(default_factory=dict)  # Of those not cut at `max_tokens`.


@dataclass(frozen=True, kw_only=True)
class SparseSettings(RoleSettings):
    max_active_dims: int | None = None
    looked_up: list[Role] = field(default_factory=list)  # In a table, with no model.


@dataclass(frozen=True, kw_only=True)
class MultiVectorSettings(RoleSettings):
    expanded_length: int = 0  # A shorter query is filled up to it,
    expansion_id: int = 0  # with this token.
    attends_expansion: bool = False

    skipped_ids: list[int] = field(default_factory=list)
    skipping_roles: list[str] = field(default_factory=list)
    kept_ids: list[int] = field(default_factory=list)  # If any, a document keeps no others.

    mean_similarity: bool = False  # Whether MaxSim is divided by the query's length.
