"""Batched sampling. `loop.py` has `generate`, and each other file one part of its step."""

from trl_ext.editflow.sampler.loop import EditFlowGeneration, generate

__all__ = ["EditFlowGeneration", "generate"]
