"""GPT-2 split over ranks as in Megatron-LM, with plain torch.distributed calls.

Each rank holds some of the attention heads, of the MLP's units and of the vocabulary. A token
costs two all_reduce calls per layer and one all_gather. Nothing here names a backend.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

Weights = dict[str, Tensor]


def share(count: int, rank: int, size: int, unit: int = 1) -> slice:
    """The part of `count` items, each `unit` wide, that a rank holds. Parts may be uneven."""
    return slice(count * rank // size * unit, count * (rank + 1) // size * unit)


def check_supported(config: GPT2Config) -> None:
    if config.activation_function != "gelu_new":
        raise ValueError(f"unsupported activation: {config.activation_function}")
    if config.scale_attn_by_inverse_layer_idx or not config.scale_attn_weights:
        raise ValueError("only GPT-2's standard attention scaling is supported")


class LayerNorm:
    def __init__(self, weights: Weights, name: str, config: GPT2Config) -> None:
        self.weight = weights[f"{name}.weight"]
        self.bias = weights[f"{name}.bias"]
        self.epsilon = config.layer_norm_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return torch.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class ColumnParallel:
    """A linear layer that computes only this rank's outputs, and so needs no communication."""

    def __init__(self, weights: Weights, name: str, outputs: Tensor | slice) -> None:
        # GPT-2 stores its matrices as [input, output].
        self.weight = weights[f"{name}.weight"][:, outputs].contiguous()
        self.bias = weights[f"{name}.bias"][outputs]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class RowParallel:
    """A linear layer that sees only this rank's inputs. The ranks' results add up to the whole."""

    def __init__(self, weights: Weights, name: str, inputs: slice, rank: int) -> None:
        self.weight = weights[f"{name}.weight"][inputs]
        # The bias must enter the sum only once.
        bias = weights[f"{name}.bias"]
        self.bias = bias if rank == 0 else torch.zeros_like(bias)

    def __call__(self, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        result = torch.addmm(self.bias, x, self.weight)
        dist.all_reduce(result, group=group)
        return result


class Attention:
    def __init__(
        self, weights: Weights, name: str, config: GPT2Config, rank: int, size: int
    ) -> None:
        self.head_width = config.n_embd // config.n_head
        mine = share(config.n_head, rank, size, unit=self.head_width)
        self.heads = (mine.stop - mine.start) // self.head_width
        # Queries, keys and values lie side by side in one matrix.
        columns = torch.arange(3 * config.n_embd).view(3, -1)[:, mine].flatten()
        self.project_in = ColumnParallel(weights, f"{name}.c_attn", columns)
        self.project_out = RowParallel(weights, f"{name}.c_proj", mine, rank)
        self.cache = torch.empty(2, 1, self.heads, config.n_positions, self.head_width)

    def __call__(self, x: Tensor, start: int, group: dist.ProcessGroup | None) -> Tensor:
        length = x.shape[0]
        projected = self.project_in(x).view(1, length, 3, self.heads, self.head_width)
        projected = projected.permute(2, 0, 3, 1, 4)
        self.cache[:, :, :, start : start + length] = projected[1:]
        keys, values = self.cache[:, :, :, : start + length].unbind()
        attended = functional.scaled_dot_product_attention(
            projected[0], keys, values, is_causal=start == 0
        )
        return self.project_out(attended[0].transpose(0, 1).flatten(1), group)


class Mlp:
    def __init__(
        self, weights: Weights, name: str, config: GPT2Config, rank: int, size: int
    ) -> None:
        mine = share(config.n_inner or 4 * config.n_embd, rank, size)
        self.expand = ColumnParallel(weights, f"{name}.c_fc", mine)
        self.contract = RowParallel(weights, f"{name}.c_proj", mine, rank)

    def __call__(self, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        return self.contract(functional.gelu(self.expand(x), approximate="tanh"), group)


class Block:
    def __init__(
        self, weights: Weights, name: str, config: GPT2Config, rank: int, size: int
    ) -> None:
        self.attention_norm = LayerNorm(weights, f"{name}.ln_1", config)
        self.attention = Attention(weights, f"{name}.attn", config, rank, size)
        self.mlp_norm = LayerNorm(weights, f"{name}.ln_2", config)
        self.mlp = Mlp(weights, f"{name}.mlp", config, rank, size)

    def __call__(self, x: Tensor, start: int, group: dist.ProcessGroup | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), start, group)
        return x + self.mlp(self.mlp_norm(x), group)


class GreedyHead:
    """Picks the likeliest token. Ranks exchange their best candidates, not all their logits."""

    def __init__(self, weight: Tensor, rank: int, size: int) -> None:
        self.tokens = share(len(weight), rank, size)
        # A product with a single row streams through this layout faster.
        self.weight = weight[self.tokens].T.contiguous()
        self.candidates = [torch.empty(2, dtype=torch.float64) for _ in range(size)]

    def __call__(self, x: Tensor, group: dist.ProcessGroup | None) -> int:
        logit, index = (x @ self.weight).max(dim=0)
        best = torch.tensor([logit.item(), self.tokens.start + index.item()], dtype=torch.float64)
        dist.all_gather(self.candidates, best, group=group)
        # Of equal logits, max keeps the first, as an argmax over the whole vocabulary does.
        _, token = max((row.tolist() for row in self.candidates), key=lambda row: row[0])
        return int(token)


class ShardedGpt2:
    """The part of a float32 `model` that rank `rank` of `size` runs.

    Building one needs no communication and leaves `model` as it was, so a program can shard
    again for another number of ranks.
    """

    def __init__(self, model: GPT2LMHeadModel, rank: int, size: int) -> None:
        config, weights = model.config, model.state_dict()
        check_supported(config)
        self.token_embedding = weights["transformer.wte.weight"]
        self.position_embedding = weights["transformer.wpe.weight"]
        self.blocks = [
            Block(weights, f"transformer.h.{layer}", config, rank, size)
            for layer in range(config.n_layer)
        ]
        self.final_norm = LayerNorm(weights, "transformer.ln_f", config)
        self.head = GreedyHead(weights["lm_head.weight"], rank, size)

    def generate(
        self, prompt: Sequence[int], count: int, group: dist.ProcessGroup | None = None
    ) -> Iterator[int]:
        """Yields the next `count` tokens. Every rank of `group` must call it, and gets the same."""
        start, unseen = 0, list(prompt)
        for _ in range(count):
            token = self._next_token(unseen, start, group)
            yield token
            start, unseen = start + len(unseen), [token]

    @torch.inference_mode()
    def _next_token(self, unseen: list[int], start: int, group: dist.ProcessGroup | None) -> int:
        """Takes a whole prompt at position 0, or one token that follows those in the cache."""
        x = self.token_embedding[unseen] + self.position_embedding[start : start + len(unseen)]
        for block in self.blocks:
            x = block(x, start, group)
        return self.head(self.final_norm(x[-1]), group)
