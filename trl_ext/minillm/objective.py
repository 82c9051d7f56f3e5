"""What MiniLLM minimises: the advantages of a buffer of rollouts, and the loss of a batch."""

from dataclasses import replace

import torch
from torch import Tensor

from trl_ext.minillm.config import MiniLLMConfig
from trl_ext.minillm.divergence import Comparison, DivergenceFunc, KLSettings
from trl_ext.minillm.lookahead import Lookahead
from trl_ext.minillm.loss import exact_advantages, mixture_logps, returns, token_rewards
from trl_ext.minillm.teachers import Teacher
from trl_ext.minillm.teachers.base import TokenCosts
from trl_ext.rollout.buffer import Minibatch, Targets
from trl_ext.rollout.logs import RowRatios
from trl_ext.rollout.prompts import stopping_all_ranks
from trl_ext.rollout.returns import OwnTokens, whiten
from trl_ext.rollout.sequences import Batch, Rollouts, Sequences
from trl_ext.rollout.trainer import RolloutTrainer


class MiniLLMObjective(RolloutTrainer):
    args: MiniLLMConfig
    divergence_func: DivergenceFunc | None
    _teacher: Teacher
    _ahead: Lookahead

    def loss(self, batch: Minibatch) -> Tensor:
        """The single-step term, the long-term term and the corpus's, for one batch of an optimiser step."""
        scores = self._compare(batch.states, batch.tokens, self._kl_settings(self.args.kd_temperature))
        advantages = self._advantages(batch, scores)
        single_step = self.args.teacher_kl_coef * self._divergence(batch, scores).sum() / batch.step_tokens
        long_term = self._clipped_loss(batch, scores.student_logps, scores.entropy, advantages)
        return single_step + long_term + self.args.lm_coef * self._corpus_loss(batch)

    def _divergence(self, batch: Minibatch, scores: Comparison) -> Tensor:
        """The single-step term at each token, (N,)."""
        args, terms = self.args, {"entropy": scores.entropy, "teacher_entropy": scores.teacher_entropy}
        if not args.single_step_decomposition:
            self._log_terms(terms)
            return torch.zeros_like(scores.reverse_kl)
        terms |= {"reverse_kl": scores.reverse_kl, "forward_kl": scores.forward_kl} | self._own_divergence(scores)
        self._log_terms(terms)
        costs = terms.get("divergence", scores.reverse_kl.lerp(scores.forward_kl, args.forward_kl_weight))
        if self.top_entropy_quantile == 1:
            return costs
        entropies, mask = batch.sequences.unflatten(scores.entropy.detach()), batch.sequences.mask
        return costs * self.get_high_entropy_mask(entropies, mask, 1 - self.top_entropy_quantile)[mask]

    def _own_divergence(self, scores: Comparison) -> dict[str, Tensor]:
        own = scores.reverse_kl if self.args.beta == 1 else scores.divergence
        return {} if own is None else {"divergence": own}

    def _corpus_loss(self, batch: Minibatch) -> Tensor | float:
        if batch.corpus is None:
            return 0.0
        corpus, step_tokens = batch.corpus
        terms = self._corpus_terms(corpus)
        self._log_terms(terms)
        return terms["lm_loss"].sum() / step_tokens

    def _corpus_terms(self, batch: Batch) -> dict[str, Tensor]:
        states = self._policy.states(batch)
        if not self.args.kd_ratio:
            return dict.fromkeys(["lm_loss", "lm_nll"], -self._policy.head().logps(states, batch.targets))
        scores = self._compare(states, batch, KLSettings(self._answer_ends, on_corpus=True))
        nll = -scores.student_logps
        return {"lm_loss": nll.lerp(scores.forward_kl, self.args.kd_ratio), "lm_nll": nll}

    def _compare(self, states: Tensor, batch: Batch, settings: KLSettings) -> Comparison:
        return self._teacher.compare(self._policy.head(), states, batch, settings)

    def _kl_settings(self, kl_temperature: float) -> KLSettings:
        return KLSettings(self._answer_ends, self.temperature, kl_temperature, divergence_func=self.divergence_func)

    # The advantages.

    @property
    def _is_on_policy(self) -> bool:
        """Whether the student alone draws each rollout, and learns from it once."""
        return self.args.long_term == "exact" and self.args.num_iterations == 1 and not self.args.teacher_mixed_alpha

    @property
    def _scores_in_loss(self) -> bool:
        """Whether the loss's own comparison can give the advantages, so that no logits are made beforehand.

        The long-term term's baseline needs all of a step's rows, so they must be in one batch.
        """
        args = self.args
        is_one_step = args.steps_per_generation == 1 if args.rkl_advantage else args.buffer_steps == 1
        needs_more = args.truncation or args.kd_temperature != args.temperature or args.log_completions
        return self._is_on_policy and is_one_step and not needs_more

    @torch.no_grad()
    def _advantages(self, batch: Minibatch, scores: Comparison) -> Tensor:
        if not self._scores_in_loss:
            return batch.inputs["advantages"]
        sequences = batch.sequences
        scores = Comparison(*sequences.unflatten(scores.stacked(1)).unbind(2))
        costs = self._teacher.judge(scores, sequences.per_token)
        return batch.inputs["advantages"] + self._long_term_advantages(sequences, scores, costs)

    def _targets(self, rollouts: Rollouts) -> Targets:
        """A token answers for its completion's task reward, and for the KL that follows it."""
        args, sequences = self.args, rollouts.sequences
        advantages = rollouts.group_advantages[:, None] * sequences.mask
        old_logps = sampler_logps = None
        if self._ahead.logps is not None:  # the student has moved since it drew them
            (old_logps, sampler_logps), self._ahead.logps = self._ahead.logps.unbind(2), None
            sequences.per_token["sampler_logps"] = sampler_logps
        if self._scores_in_loss:
            self._read(rollouts)
            return Targets(advantages, old_logps, sequences.per_token)

        scores, costs = self._score(rollouts, args.kd_temperature)
        advantages += self._long_term_advantages(sequences, scores, costs)
        if old_logps is None or sampler_logps is None:
            old_logps, sampler_logps = scores.student_logps, self._sampler_logps(rollouts, scores)
        # Tokens that were not drawn from the student alone get an importance weight.
        weights = (old_logps - sampler_logps).exp()
        if args.teacher_mixed_alpha > 0 or args.truncation:
            self._train_metrics.add_means({"importance_weight": weights[sequences.mask]})
        if args.long_term == "sampled":
            return Targets(advantages, sampler_logps, sequences.per_token)
        # The weight leaves the clip: w·min(ρA, clip(ρ)A) is min(ρ·wA, clip(ρ)·wA).
        return Targets(advantages * weights, old_logps, sequences.per_token)

    def _long_term_advantages(self, sequences: Sequences, scores: Comparison, costs: TokenCosts) -> Tensor | float:
        args, mask = self.args, sequences.mask
        finite = {
            "the student's log-probabilities": scores.student_logps,
            "the teacher's log-probabilities": scores.teacher_logps,
        }
        if args.single_step_decomposition:
            finite["the reverse KL to the teacher"] = scores.reverse_kl
        self._runner.require_finite(mask, finite)
        self._train_metrics.add_ratios(self._teacher_metrics(sequences, costs))
        if not args.rkl_advantage:
            return 0.0
        rewards = token_rewards(costs.log_ratios, args.reward_scale or 1, args.reward_clip or torch.inf)
        self._train_metrics.add_means({"token_reward": rewards[mask]})
        own, total = OwnTokens(mask), self._runner.sum_over_ranks
        if args.long_term == "exact":
            later = own.gather(costs.costs if scores.divergence is None else scores.divergence)
            advantages = exact_advantages(later, own.gather(costs.own_costs), own.mask, args.gamma, total)
        else:
            advantages = returns(own.gather(rewards), own.mask, args.gamma, args.length_normalization)
            advantages = whiten(advantages, own.mask, total) if args.whiten_advantages else advantages
        return args.teacher_kl_coef * own.scatter(advantages)

    def _read(self, rollouts: Rollouts) -> None:
        """Leave the teacher's notes in the rollouts."""
        rows = rollouts.rows
        if self.rollout_func is not None:  # where it made other prompts than the rows', the teacher reads those
            pairs = zip(rows, rollouts.prompt_ids, strict=True)
            rows = [row if self._prompts.encode(row) == ids else row | {"prompt": None} for row, ids in pairs]
        with stopping_all_ranks():
            rollouts.sequences.per_token |= self._teacher.read(replace(rollouts, rows=rows))

    def _score(self, rollouts: Rollouts, kl_temperature: float) -> tuple[Comparison, TokenCosts]:
        """Have the teacher read the rollouts, and compare the two models."""
        self._read(rollouts)
        notes, settings = rollouts.sequences.per_token, self._kl_settings(kl_temperature)
        judged = scores = self._compare_rollouts(rollouts, settings)
        notes.setdefault("sampler_logps", scores.student_logps)  # for a teacher that estimates from the draws
        if kl_temperature != self.temperature:
            judged = self._compare_rollouts(rollouts, replace(settings, temperature=kl_temperature))
        return scores, self._teacher.judge(judged, notes)

    def _compare_rollouts(self, rollouts: Rollouts, settings: KLSettings) -> Comparison:
        """Without gradients, from stored states. All is (B, T)."""
        notes = rollouts.sequences.per_token | {"states": self._policy.states_of(rollouts)}
        stored = replace(rollouts.sequences, per_token=notes)
        table = self._policy.score(stored, lambda x: self._compare(x.per_token["states"], x, settings).stacked(1))
        return Comparison(*table.unbind(2))

    def _sampler_logps(self, rollouts: Rollouts, scores: Comparison) -> Tensor:
        """log m(y), (B, T), where m is the distribution that each token was drawn from."""
        alpha, truncation, stops = self.args.teacher_mixed_alpha, self.args.truncation, self._answer_ends
        whole = mixture_logps(scores.teacher_logps, scores.student_logps, alpha)
        if not truncation:
            return whole
        if alpha:
            scores = self._compare_rollouts(rollouts, KLSettings(stops, self.temperature, truncation=truncation))
            cut = mixture_logps(scores.teacher_logps, scores.student_logps, alpha)
        else:
            cut = self._policy.logps(rollouts.sequences, self._policy.states_of(rollouts), truncation, stops)
        return cut.where(cut.isfinite(), whole)  # rounding can put a drawn token just outside the cut

    def _teacher_metrics(self, sequences: Sequences, costs: TokenCosts) -> RowRatios:
        return self._teacher.figures(replace(sequences, per_token=sequences.per_token | {"costs": costs.costs}))
