"""The distribution that tokens are drawn from: the model's at a temperature, cut by top-k and then by top-p.

The transformers engine and the learner both use this, and vLLM has the same rule. So a token has
one log-prob on both sides, renormalised over the tokens that are kept.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_USUAL_NUCLEUS = 512  # tokens. Finding this many of the likeliest is far quicker than sorting them all


class Distribution(NamedTuple):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    @property
    def is_truncated(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    def truncate(self, logprobs: Tensor) -> Tensor:
        """Renormalise [row, vocabulary] over the kept tokens. The others get minus infinity."""
        if not self.is_truncated:
            return logprobs
        return logprobs.masked_fill(logprobs < self._least_kept(logprobs), -torch.inf).log_softmax(-1)

    def renormalise(self, logprobs: Tensor, rows: Tensor, drawn: Tensor) -> Tensor:
        """Renormalise the log-probs of tokens that were drawn, where `drawn[i]` is from `logprobs[rows[i]]`.

        Rounding, or an update since, can put a drawn token beyond the cut. It then counts as kept.
        """
        if not self.is_truncated:
            return drawn
        least_kept = self._least_kept(logprobs)
        kept_mass = logprobs.masked_fill(logprobs < least_kept, -torch.inf).logsumexp(-1)[rows]
        is_beyond_cut = drawn < least_kept[rows, 0]
        return drawn - torch.where(is_beyond_cut, torch.logaddexp(kept_mass, drawn), kept_mass)

    @torch.no_grad()
    def _least_kept(self, logprobs: Tensor) -> Tensor:
        """The log-prob of each row's least likely token that is kept, [row, 1]."""
        vocabulary = logprobs.shape[-1]
        likeliest = logprobs.topk(min(vocabulary, self.top_k or _USUAL_NUCLEUS)).values
        if self.top_p == 1:
            return likeliest[:, -1:]
        if self.top_k:
            return self._end_of_nucleus(likeliest, likeliest.softmax(-1))

        least_kept = self._end_of_nucleus(likeliest, likeliest.exp())
        has_wider_nucleus = likeliest.exp().sum(-1) < self.top_p
        all_sorted = logprobs[has_wider_nucleus].sort(descending=True).values
        least_kept[has_wider_nucleus] = self._end_of_nucleus(all_sorted, all_sorted.exp())
        return least_kept

    def _end_of_nucleus(self, sorted_logprobs: Tensor, probabilities: Tensor) -> Tensor:
        """The log-prob of the token with which the likeliest ones reach `top_p`."""
        last_kept = (probabilities.cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
        return sorted_logprobs.gather(-1, last_kept)
