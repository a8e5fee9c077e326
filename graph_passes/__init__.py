"""Rewrites a standard ONNX transformer into the fused operators."""

from .pipeline import fuse
from .report import Report
from .rewriting import NotFusable

__all__ = ["NotFusable", "Report", "fuse"]
