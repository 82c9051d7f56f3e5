"""The plain way to do what the fast paths do: whole models, dense logits and Python loops."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from trl_ext.rollout.decoder import draw


def left_padded(prompts, device="cpu"):
    rows = [torch.tensor(prompt, device=device) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    return ids, pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")


def forward(model, ids, mask, **kwargs):
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]
    return model(input_ids=ids, attention_mask=mask, position_ids=positions, **kwargs)


@torch.no_grad()
def decode(models, prompts, turns, uniforms, stop_ids, vocab_size, temperature=1.0):
    """Every model reads every token of every row."""
    tokens, mask = left_padded(prompts, uniforms.device)
    caches, columns = [DynamicCache(config=model.config) for model in models], []
    for step, turn in enumerate(turns):
        logits = [
            forward(model, tokens, mask, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1, :vocab_size]
            for model, cache in zip(models, caches, strict=True)
        ]
        tokens = draw(logits[turn].float() / temperature, uniforms[:, step])[0][:, None]
        mask = torch.cat([mask, torch.ones_like(tokens)], 1)
        columns.append(tokens)
    rows = torch.cat(columns, 1).tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in stop_ids), None)] for row in rows]


def joined(prompts, completions, device):
    """Ids and mask with prompts padded on the left and completions on the right, and the completions' mask."""
    ids, mask = left_padded(prompts, device)
    tails = [torch.tensor(row, device=device) for row in completions]
    real = pad_sequence([torch.ones_like(tail) for tail in tails], batch_first=True)
    return torch.cat([ids, pad_sequence(tails, batch_first=True)], 1), torch.cat([mask, real], 1), real.bool()


def states(model, prompts, completions):
    """(tokens, hidden): the state that predicts each completion token."""
    ids, mask, real = joined(prompts, completions, model.device)
    return forward(model.base_model, ids, mask, use_cache=False).last_hidden_state[:, -real.size(1) - 1 : -1][real]


def logits(model, prompts, completions, vocab_size):
    """(tokens, vocabulary)."""
    ids, mask, real = joined(prompts, completions, model.device)
    output = forward(model, ids, mask, use_cache=False, logits_to_keep=real.size(1) + 1)
    return output.logits[:, :-1, :vocab_size][real].float()


def picked(logits, completions, temperature=1.0):
    targets = torch.tensor([token for row in completions for token in row], device=logits.device)
    return (logits / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]


def by_row(values, completions):
    return [row.tolist() for row in values.split([len(row) for row in completions])]


def whitened(values):
    return (values - values.mean()) / (values.var(correction=0) + 1e-8).sqrt()


def surrogate(ratio, advantages, epsilon):
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - epsilon, 1 + epsilon) * advantages).mean()


def kl(first, second):
    first, second = first.log_softmax(-1), second.log_softmax(-1)
    return (first.exp() * (first - second)).sum(-1).mean()


def truncated(logits, top_k, top_p, min_p=None):
    """Keep the k likeliest tokens, and of those the fewest that hold p of their mass. `min_p` goes alone."""
    if min_p:
        return logits.masked_fill(logits.exp() < min_p * logits.exp().amax(1, keepdim=True), -torch.inf)
    ranks = logits.argsort(1, descending=True).argsort(1)
    logits = logits.masked_fill(ranks >= (top_k or logits.size(1)), -torch.inf)
    if top_p == 1:
        return logits
    shares = logits.softmax(1).sort(1, descending=True).values
    return logits.masked_fill((shares.cumsum(1) - shares).gather(1, ranks) >= top_p, -torch.inf)
