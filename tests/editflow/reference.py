"""Naive versions of the fast paths, for the tests and the benchmarks."""

from types import SimpleNamespace

import torch
from torch import nn

from trl_ext import EditFlowModel
from trl_ext.editflow.paths import DELETE, INSERT, SUBSTITUTE, allowed_edits
from trl_ext.editflow.schedules import SCHEDULES


def dense_loss(model, x_t, time, prompt_length, edits, edit_weight, weight):
    """Each row's loss, with both token heads and a log-softmax at every position."""
    real = x_t >= 0
    output = model(x_t.clamp(min=0), real, time, prompt_length)
    everywhere = torch.ones_like(real).nonzero(as_tuple=True)
    log_q = {
        kind: model.token_head(kind, output.features, *everywhere).float().log_softmax(-1).view(*real.shape, -1)
        for kind in (SUBSTITUTE, INSERT)
    }
    losses = (output.log_rates.exp() * allowed_edits(real, prompt_length)).sum((1, 2))
    for kind in (SUBSTITUTE, DELETE, INSERT):
        row, position, _, token = (column[edits.kind == kind] for column in edits)
        log_likelihood = output.log_rates[row, position, kind]
        if kind != DELETE:
            log_likelihood = log_likelihood + log_q[kind][row, position, token]
        losses = losses.index_add(0, row, -edit_weight[edits.kind == kind] * log_likelihood)
    return weight * losses


def apply_edits(tokens, edits):
    """Apply (position, kind, token) triples to a list, all at once."""
    result = []
    for position, token in enumerate(tokens):
        here = [(kind, new) for where, kind, new in edits if where == position]
        if not any(kind == DELETE for kind, _ in here):
            result.append(next((new for kind, new in here if kind == SUBSTITUTE), token))
        result += [new for kind, new in here if kind == INSERT]
    return result


def greedy_revision(model, prompt, draft, steps, threshold, guidance_scale=0.0):
    """One unpadded row, one position at a time."""
    contexts = [prompt, [model.config.anchor_token_id]]
    for step in range(steps):
        outputs = [model(torch.tensor([start + draft]), None, step / steps, len(start)) for start in contexts]

        def guided(kind, index, outputs=outputs):
            values = []
            for start, output in zip(contexts, outputs, strict=True):
                row, position = torch.tensor([0]), torch.tensor([len(start) - 1 + index])
                if kind is None:
                    values.append(output.log_rates[row, position][0])
                else:
                    log_q = model.token_head(kind, output.features, row, position)[0].log_softmax(-1)
                    log_q[[model.config.mask_token_id, model.config.pad_token_id]] = -1e4
                    values.append(log_q)
            return (1 + guidance_scale) * values[0] - guidance_scale * values[1]

        edits = []
        for index in range(1 + len(draft)):
            substitute, delete, insert = guided(None, index).exp().tolist()
            if index:
                q, token = guided(SUBSTITUTE, index).softmax(-1).max(-1)
                helps, harms = max(substitute * q, delete), max(1 - substitute - delete, 0)
                if helps / (helps + harms) > threshold:
                    edits.append((index, DELETE if delete > substitute * q else SUBSTITUTE, int(token)))
            q, token = guided(INSERT, index).softmax(-1).max(-1)
            if insert * q / (insert * q + max(1 - insert, 0)) > threshold:
                edits.append((index, INSERT, int(token)))
        before, draft = draft, apply_edits([None, *draft], edits)[1:]
        if draft == before:
            break
    return draft


class ExactRates(nn.Module):
    """The best possible model of texts that repeat one token, with each of `lengths` equally likely."""

    position_limit = None
    generate = EditFlowModel.generate

    def __init__(self, config, lengths):
        super().__init__()
        self.config, self.lengths = config, torch.tensor(lengths, dtype=torch.float64)

    def forward(self, input_ids, attention_mask, time, prompt_length):
        shown = (attention_mask.sum(1) - prompt_length)[:, None]
        missing = self.lengths - shown
        kappa = SCHEDULES[self.config.schedule].kappa(time.double()).clamp(max=1 - 1e-9)[:, None]
        log_odds = (self.lengths + 1).lgamma() - (missing + 1).lgamma() + missing * (1 - kappa).log()
        pending = (log_odds.masked_fill(missing < 0, -1e9).softmax(1) * missing.clamp(min=0)).sum(1, keepdim=True)
        rates = torch.zeros(*input_ids.shape, 3)
        rates[..., INSERT] = pending / (shown + 1)
        return SimpleNamespace(log_rates=rates.clamp(min=1e-30).log(), features=rates)

    def token_head(self, kind, features, row, position):
        return torch.eye(self.config.num_tokens)[[7]].log().repeat(len(row), 1)
