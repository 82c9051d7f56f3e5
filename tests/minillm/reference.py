"""MiniLLM with two whole models and dense logits. It runs the teacher again for every pass, as the original does."""

from statistics import fmean as mean

import torch

from tests.rollout import naive


class NaiveMiniLLM:
    def __init__(self, student, teacher, args, vocab_size):
        self.models, self.args, self.vocab_size = (student, teacher), args, vocab_size

    def logits(self, prompts, completions):
        student = naive.logits(self.models[0], prompts, completions, self.vocab_size)
        with torch.no_grad():
            return student, naive.logits(self.models[1], prompts, completions, self.vocab_size)

    @torch.no_grad()
    def score(self, prompts, completions):
        args, self.rollouts = self.args, (prompts, completions)
        logits = self.logits(prompts, completions)
        self.old_q = naive.picked(logits[0], completions, args.temperature).exp()
        cut_q, cut_p = (naive.picked(self.cut(each / args.temperature), completions).exp() for each in logits)
        self.weights = self.old_q / ((1 - args.teacher_mixed_alpha) * cut_q + args.teacher_mixed_alpha * cut_p)
        if args.long_term == "exact":
            self.advantages = self.exact(*(each / args.kd_temperature for each in logits), completions)
            return
        log_q, log_p = (naive.picked(each, completions, args.kd_temperature) for each in logits)
        rewards = ((log_p - log_q) / args.reward_scale).clamp(-args.reward_clip, args.reward_clip)
        returns = [
            sum(args.gamma**k * r for k, r in enumerate(row[t:])) / (len(row) - t if args.length_normalization else 1)
            for row in naive.by_row(rewards, completions)
            for t in range(len(row))
        ]
        returns = rewards.new_tensor(returns)
        self.advantages = naive.whitened(returns) if args.whiten_advantages else returns

    def cut(self, logits):
        return naive.truncated(logits, self.args.top_k, self.args.top_p, self.args.min_p)

    def exact(self, student, teacher, completions):
        costs = (student.softmax(1) * (student.log_softmax(1) - teacher.log_softmax(1))).sum(1)
        usual, gamma = costs.mean().item(), self.args.gamma
        rows = [
            [sum(gamma**k * (usual - cost) for k, cost in enumerate(row[t + 1 :], 1)) for t in range(len(row))]
            for row in naive.by_row(costs, completions)
        ]
        columns = [[row[t] for row in rows if t < len(row)] for t in range(max(map(len, rows)))]
        means = [mean(column) if len(column) > 1 else 0 for column in columns]
        return self.weights * costs.new_tensor([value - means[t] for row in rows for t, value in enumerate(row)])

    def loss(self, corpus_blocks=()):
        args = self.args
        student, teacher = self.logits(*self.rollouts)
        ratio = naive.picked(student, self.rollouts[1], args.temperature).exp() / self.old_q
        ratio = ratio if args.long_term == "exact" else self.weights * ratio
        loss = args.rkl_advantage * naive.surrogate(ratio, self.advantages, args.epsilon)
        q, p, share = student / args.kd_temperature, teacher / args.kd_temperature, args.forward_kl_weight
        loss += args.single_step_decomposition * ((1 - share) * naive.kl(q, p) + share * naive.kl(p, q))
        if corpus_blocks:
            tails = [block[1:] for block in corpus_blocks]
            student, teacher = self.logits([block[:1] for block in corpus_blocks], tails)
            nll = -naive.picked(student, tails).mean()
            loss += args.lm_coef * ((1 - args.kd_ratio) * nll + args.kd_ratio * naive.kl(teacher, student))
        return loss
