"""Decoding from a fixed-size cache. On CUDA its steps replay as graphs, since eager ones wait on kernel launches."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from trl_ext.models.readers import Reader
from trl_ext.shards import is_sharded

_WIDTHS = (1, 2, 4, 8, 16)
_MODEL_TYPES = ("gpt2", "llama", "qwen2", "qwen3")


def why_no_graphs(model: PreTrainedModel) -> str | None:
    """The reason that `FixedReader` cannot run this model, if there is one."""
    config = model.config
    family = config.model_type.removesuffix("_parscale")
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    obstacles = {
        f"only {', '.join(_MODEL_TYPES)} models are supported": family not in _MODEL_TYPES,
        "it needs sdpa or eager attention": config._attn_implementation not in ("sdpa", "eager"),
        "the model has sliding-window layers": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        "the model's RoPE changes with the length": rope_type in ("dynamic", "longrope"),
        "the weights are quantised": getattr(model, "is_quantized", False),
        "the weights are sharded": is_sharded(model) or len({p.device for p in model.parameters()}) > 1,
    }
    return next((reason for reason, found in obstacles.items() if found), None)


class _SlotCache(Cache):
    """Writes keys and values to the slots named in `self.slots`, in tensors that never move."""

    def __init__(self, size: int) -> None:
        super().__init__(layers=[])
        self.size = size
        self.slots = torch.empty(0)
        self.tensors: dict[int, list[Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if layer_idx not in self.tensors:
            self.tensors[layer_idx] = [new.new_zeros(*new.shape[:2], self.size, new.size(3)) for new in (keys, values)]
        all_keys, all_values = self.tensors[layer_idx]
        return all_keys.index_copy_(2, self.slots, keys), all_values.index_copy_(2, self.slots, values)


class FixedReader(Reader):
    """Reads in a few fixed widths. A narrower read is padded, and later tokens overwrite the slots that it wasted.

    Weights change in place, so the graphs outlive optimiser steps.
    """

    drops_rows = False
    _built_for: tuple = ()

    def start(self, prompt_ids: Tensor, prompt_mask: Tensor, max_new_tokens: int) -> Tensor:
        (batch, width), device = prompt_ids.shape, self.model.device
        size = -(-(width + max_new_tokens + _WIDTHS[-1]) // 64) * 64
        self.autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        built_for = (batch, self.autocast, *(parameter.data_ptr() for parameter in self.model.parameters()))
        if built_for != self._built_for or size > self.cache.size:
            self._built_for, self.cache = built_for, _SlotCache(size)
            self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
            self.attended = torch.empty(batch, size, dtype=torch.bool, device=device)
            self.positions = torch.empty(batch, size, dtype=torch.long, device=device)
            self.tokens = torch.zeros(batch, _WIDTHS[-1], dtype=torch.long, device=device)
            self.cursor = torch.zeros((), dtype=torch.long, device=device)
        self.attended.fill_(True)
        prompt_mask = prompt_mask.to(device)
        self.attended[:, :width] = prompt_mask
        # Wasted slots must not index past a learned position table.
        last_position = prompt_mask.sum(1, keepdim=True) + max_new_tokens - 1
        self.positions.copy_((self.attended.cumsum(1) - 1).clamp(min=0).minimum(last_position))
        self.cursor.zero_()
        states = self._fixed_forward(prompt_ids.to(device))[:, -1:]
        self.cursor += width
        return states.to(prompt_ids.device)

    def read(self, tokens: Tensor) -> Tensor:
        states = []
        for chunk in tokens.to(self.tokens.device).split(_WIDTHS[-1], dim=1):
            count = chunk.size(1)
            self.tokens[:, :count] = chunk
            states.append(self._replay(next(width for width in _WIDTHS if width >= count))[:, :count].clone())
            self.cursor += count
        return torch.cat(states, dim=1).to(tokens.device)

    def finish(self) -> None:
        """The graphs hold the cache's addresses, so it stays."""

    def _replay(self, width: int) -> Tensor:
        tokens = self.tokens[:, :width]
        if not tokens.is_cuda:
            return self._fixed_forward(tokens)
        if width not in self.graphs:
            self._fixed_forward(tokens)  # libraries set themselves up on first use, which cannot be captured
            graph = torch.cuda.CUDAGraph()
            # Other threads (pinned loading, NCCL's watchdog) keep calling CUDA meanwhile.
            stream = torch.cuda.Stream(tokens.device)  # the default one is on the first device that ever captured
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.graphs[width] = graph, self._fixed_forward(tokens)
        graph, states = self.graphs[width]
        graph.replay()
        return states

    def _fixed_forward(self, tokens: Tensor) -> Tensor:
        device, (autocast, autocast_dtype) = tokens.device, self.autocast
        slots = self.cache.slots = self.cursor + torch.arange(tokens.size(1), device=device)
        columns = torch.arange(self.cache.size, device=device)
        # Padding attends to itself, or its softmax would be NaN.
        visible = ((columns < slots[:, None]) & self.attended[:, None]) | (columns == slots[:, None])
        bias = torch.where(visible, 0.0, -torch.inf).to(autocast_dtype if autocast else self.model.dtype)
        # A cached cast would freeze today's weights into the graph.
        with torch.autocast(device.type, autocast_dtype, enabled=autocast, cache_enabled=False):
            return self._backbone(tokens, bias[:, None], self.positions[:, slots])
