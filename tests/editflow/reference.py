"""Naive versions of the fast paths, for the tests and the benchmarks."""

from itertools import groupby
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


def merge_twins(draft, substitute, delete, insert):
    """In place, on rates by column: `insert` and `substitute` have one for each token. Column 0 is the prompt's."""
    for token, run in groupby(range(1, 1 + len(draft)), key=lambda column: draft[column - 1]):
        run = list(run)
        left = sum(delete[column].item() for column in run)
        for column in run:
            delete[column] = min(left, max(1 - substitute[column].sum(), delete[column]))
            left -= delete[column].item()
        gaps = [*run, run[0] - 1]
        total = sum(insert[gap, token].item() for gap in gaps)
        chosen = gaps[: max(1, round(total))]
        for gap in gaps:
            insert[gap, token] = total / len(chosen) if gap in chosen else 0


@torch.no_grad()
def greedy_revision(model, prompt, draft, steps, threshold, guidance_scale=0.0):
    """One unpadded row, with both token heads at every position."""

    def read(start, time):
        output = model(torch.tensor([start + draft]), None, time, len(start))
        positions = torch.arange(len(start) - 1, len(start) + len(draft))
        heads = [model.token_head(kind, output.features, 0 * positions, positions) for kind in (SUBSTITUTE, INSERT)]
        return output.log_rates[0, positions], *(logits.log_softmax(-1) for logits in heads)

    for step in range(steps):
        views = zip(*(read(start, step / steps) for start in (prompt, [model.config.anchor_token_id])), strict=True)
        log_rates, *log_q = ((1 + guidance_scale) * prompted - guidance_scale * bare for prompted, bare in views)
        for logits in log_q:
            logits[:, [model.config.mask_token_id, model.config.pad_token_id]] = -1e4
        rates = log_rates.exp()
        substitute, insert = rates[:, :1] * log_q[0].softmax(-1), rates[:, 2:] * log_q[1].softmax(-1)
        delete = rates[:, DELETE]
        merge_twins(draft, substitute, delete, insert)

        edits = []
        for index in range(1 + len(draft)):
            best, token = substitute[index].max(-1)
            helps, harms = max(best, delete[index]), max(1 - substitute[index].sum() - delete[index], 0)
            if index and helps / (helps + harms) > threshold:
                edits.append((index, DELETE if delete[index] > best else SUBSTITUTE, int(token)))
            helps, token = insert[index].max(-1)
            if helps / (helps + max(1 - insert[index].sum(), 0)) > threshold:
                edits.append((index, INSERT, int(token)))
        if all(kind == SUBSTITUTE and token == draft[index - 1] for index, kind, token in edits):
            break
        draft = apply_edits([None, *draft], edits)[1:]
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


class ExactSorter(ExactRates):
    """Knows the answer, the sorted prompt, and spreads each missing or surplus token evenly over its twins."""

    def forward(self, input_ids, attention_mask, time, prompt_length):
        insert = torch.zeros(*input_ids.shape, self.config.num_tokens)
        rates = torch.zeros(*input_ids.shape, 3)
        for row, (ids, real, start) in enumerate(zip(input_ids, attention_mask, prompt_length.tolist(), strict=True)):
            prompt, text = ids[:start].tolist(), ids[real][start:].tolist()
            for token in {*prompt, *text}:
                first, shown = start + sum(other < token for other in text), text.count(token)
                missing = prompt.count(token) - shown
                insert[row, first - 1 : first + shown, token] = max(missing, 0) / (shown + 1)
                rates[row, first : first + shown, DELETE] = max(-missing, 0) / max(shown, 1)
        rates[..., INSERT] = insert.sum(-1)
        return SimpleNamespace(log_rates=rates.log(), features=insert)

    def token_head(self, kind, features, row, position):
        return features[row, position].clamp(min=1e-30).log()
