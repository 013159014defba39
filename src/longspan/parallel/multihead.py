"""`torch.nn.MultiheadAttention`, with its heads divided as in Ulysses."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from longspan.parallel.grid import shares
from longspan.parallel.ranks import Ranks, all_gather, all_to_all
from longspan.utils.errors import Refused


class _Masks(NamedTuple):
    """The masks of one call, as numbers to add to the attention scores."""

    pairs: Tensor | None  # [batch, heads, queries, keys], where batch and heads may be 1
    padding: Tensor | None  # [batch, 1, 1, keys]
    causal: bool  # whether the kernel applies its own causal mask; then the other two are None


class UlyssesMultiheadAttention(nn.MultiheadAttention):
    """A drop-in replacement for `nn.MultiheadAttention` that splits the heads into shards.

    Args:
        world_size: The number of shards, which need not divide the heads. Default: the group's size, or 1.
        group: A process group. Without a group, inputs and outputs are whole, and the shards run one after another.
            With a group, each rank runs one shard. Each rank passes a contiguous slice of the tokens (in rank order, of
            any length) and gets the output for that slice. `attn_mask` must be the whole mask, and `key_padding_mask`
            may be whole or sliced. Each rank gets only a part of the parameters' gradients: sum them over the group.

    Unlike the native module, `need_weights` is False by default and `is_causal` needs no `attn_mask` beside it.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *args: Any,
        world_size: int | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(embed_dim, num_heads, *args, **kwargs)
        self._ranks = Ranks(group)
        self.world_size = self._ranks.size if world_size is None else world_size
        if type(self.world_size) is not int or self.world_size < 1:
            raise Refused(f"world_size must be a positive whole number, not {world_size!r}.")
        if group is not None and self.world_size != self._ranks.size:
            raise Refused(
                f"world_size is {world_size}, but the group has {self._ranks.size} ranks. Leave out world_size."
            )
        # Without a hook here, nn.TransformerEncoderLayer's inference path would read the weights and skip `forward`.
        self.register_forward_pre_hook(_keep_forward)

    @property
    def group(self) -> "torch.distributed.ProcessGroup | None":
        return self._ranks.group

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, world_size={self.world_size}"

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = self._project(query, key, value)
        batched = query.ndim == 3
        if key_padding_mask is not None and not batched:
            key_padding_mask = key_padding_mask.unsqueeze(0)
        lengths, key_lengths, padding = self._survey(q, k, key_padding_mask)
        scores = q.shape[1], self.num_heads, sum(lengths), sum(key_lengths)
        masks = _read_masks(attn_mask, padding, is_causal, need_weights, scores, q)

        heads = shares(self.num_heads, self.world_size)
        if self._ranks.size == 1:
            shards = [self._attend(q[:, :, h], k[:, :, h], v[:, :, h], h, masks, need_weights) for h in heads]
        else:
            shards = self._attend_across_ranks(q, k, v, heads, lengths, key_lengths, masks, need_weights)
        out, *weights = (torch.cat(parts, 2) for parts in zip(*shards, strict=True))

        out = self.out_proj(out.flatten(2).flatten(0, 1)).unflatten(0, out.shape[:2])
        out = out.squeeze(1) if not batched else out.transpose(0, 1) if self.batch_first else out
        if not need_weights:
            return out, None
        found = weights[0].permute(1, 2, 0, 3).contiguous()
        found = found.mean(1) if average_attn_weights else found
        return out, found if batched else found.squeeze(0)

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        """Return Q, K and V as [tokens, batch, heads, dim].

        The matrix products are the same as in `nn.MultiheadAttention`, so the results are equal bit for bit.
        """
        if any(x.is_nested for x in inputs):
            raise Refused("Nested tensors are not supported. Give nn.TransformerEncoder enable_nested_tensor=False.")
        shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
        if {x.ndim for x in inputs} not in ({2}, {3}):
            raise Refused(f"query, key and value must all have 2 or all have 3 dimensions, not {shapes}.")
        query, key, value = (
            x.unsqueeze(1) if x.ndim == 2 else x.transpose(0, 1) if self.batch_first else x for x in inputs
        )
        widths = self.embed_dim, self.kdim, self.vdim
        if (
            key.shape[:2] != value.shape[:2]
            or key.shape[1] != query.shape[1]
            or widths != tuple(x.shape[-1] for x in inputs)
        ):
            raise Refused(
                f"query, key and value must share one batch size and have the last dimensions {widths}. "
                "key and value must also share one length. "
                f"The given shapes are {shapes}, with batch_first={self.batch_first}."
            )
        packed = self.in_proj_weight is not None
        sources = [query, key, value]
        if packed and inputs[1] is inputs[2]:  # inputs that are the same tensor share one matrix product
            sources = [query] if inputs[0] is inputs[1] else [query, key]
        rows = [self.embed_dim] * (len(sources) - 1) + [self.embed_dim * (4 - len(sources))]
        weights = (
            self.in_proj_weight.split(rows) if packed else (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        )
        biases = [None] * len(rows) if self.in_proj_bias is None else self.in_proj_bias.split(rows)
        products = map(functional.linear, sources, weights, biases)
        return [x.unflatten(2, (self.num_heads, -1)) for product in products for x in product.split(self.embed_dim, 2)]

    def _survey(self, q: Tensor, k: Tensor, padding: Tensor | None) -> tuple[list[int], list[int], Tensor | None]:
        """Return every rank's number of queries, every rank's number of keys, and the whole additive padding mask."""
        width = -1 if padding is None else padding.shape[-1]
        facts = self._ranks.compare([len(q), len(k), q.shape[1], width], q.device)
        lengths, key_lengths, batches, widths = ([int(number) for number in fact] for fact in facts)
        if len(set(batches)) > 1:
            raise Refused(f"The ranks have batches of {batches} rows. Give every rank a slice of the same rows.")
        if set(widths) == {-1}:
            return lengths, key_lengths, None
        is_whole = set(widths) == {sum(key_lengths)}
        if padding is None or padding.shape[:-1] != (batches[0],) or not (is_whole or widths == key_lengths):
            raise Refused(
                f"key_padding_mask must be [batch, keys], which is {(batches[0], sum(key_lengths))}. "
                "With a group, every rank passes the whole mask, or every rank passes its slice of it."
            )
        padding = _additive(padding, q.dtype)
        if not is_whole:
            padding = torch.cat(all_gather(self._ranks, padding, [(batches[0], keys) for keys in key_lengths]), 1)
        return lengths, key_lengths, padding

    def _attend_across_ranks(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: list[slice],
        lengths: list[int],
        key_lengths: list[int],
        masks: _Masks,
        need_weights: bool,
    ) -> list[list[Tensor]]:
        """Exchange tokens for heads, attend, and exchange back. Return each shard's results for this rank's queries."""
        ranks, batch = self._ranks, q.shape[1]
        mine = heads[ranks.rank]
        row = batch, mine.stop - mine.start, self.head_dim
        shapes = [
            [(length, *row), (keys, *row), (keys, *row)] for length, keys in zip(lengths, key_lengths, strict=True)
        ]
        incoming = all_to_all(ranks, [[x[:, :, share] for x in (q, k, v)] for share in heads], shapes)
        queries, keys, values = (torch.cat(parts) for parts in zip(*incoming, strict=True))
        with ranks.per_rank_rng(q.device) if self.training and self.dropout else nullcontext():
            results = [x.to(q.dtype) for x in self._attend(queries, keys, values, mine, masks, need_weights)]
        shapes = [[(len(q), batch, share.stop - share.start, x.shape[3]) for x in results] for share in heads]
        return all_to_all(ranks, list(zip(*(x.split(lengths) for x in results), strict=True)), shapes)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, heads: slice, masks: _Masks, need_weights: bool) -> list[Tensor]:
        """Attend with one shard of heads. Return [output] or [output, weights], each [queries, batch, heads, ...]."""
        given = len(k)
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([x, bias.view(1, 1, self.num_heads, -1)[:, :, heads].expand(-1, x.shape[1], -1, -1)])
                for x, bias in ((k, self.bias_k), (v, self.bias_v))
            )
        if self.add_zero_attn:
            k, v = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in (k, v))
        q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))

        mask = masks.pairs if masks.pairs is None or masks.pairs.shape[1] != self.num_heads else masks.pairs[:, heads]
        if masks.padding is not None:
            mask = masks.padding if mask is None else mask + masks.padding
        if mask is not None and k.shape[2] > given:
            mask = functional.pad(mask, (0, k.shape[2] - given))
        dropout = self.dropout if self.training else 0.0
        if need_weights or not (q.numel() and k.numel()):  # fused kernels crash on a shard without heads
            out, weights = _with_weights(q, k, v, mask, dropout)
            results = [out, weights] if need_weights else [out]
        else:
            results = [functional.scaled_dot_product_attention(q, k, v, mask, dropout, masks.causal)]
        return [x.permute(2, 0, 1, 3) for x in results]


def _keep_forward(*_: object) -> None:
    pass


def _with_weights(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> list[Tensor]:
    leading = q.shape[:2]
    q, keys = (q * math.sqrt(1 / q.shape[-1])).flatten(0, 1), k.flatten(0, 1).mT
    scores = q @ keys if mask is None else torch.baddbmm(mask.expand(*leading, -1, -1).flatten(0, 1), q, keys)
    weights = functional.dropout(scores.softmax(-1), dropout).unflatten(0, leading)
    return [weights @ v, weights]


def _read_masks(
    pairs: Tensor | None, padding: Tensor | None, causal: bool, need_weights: bool, scores: Sequence[int], like: Tensor
) -> _Masks:
    """Check the masks' shapes, and convert them to additive masks.

    As in `nn.MultiheadAttention`, `causal` is a promise that `attn_mask` (here `pairs`), if given, is the causal mask.
    """
    batch, heads, queries, keys = scores
    if pairs is not None and pairs.shape not in ((queries, keys), (batch * heads, queries, keys)):
        raise Refused(
            f"attn_mask must be {(queries, keys)} or {(batch * heads, queries, keys)}, not {tuple(pairs.shape)}. "
            "With a group, every rank passes the whole mask."
        )
    if causal and padding is None and not need_weights:
        return _Masks(None, None, True)
    if causal and pairs is None:
        pairs = like.new_ones(queries, keys, dtype=torch.bool).triu_(1)
    if pairs is not None:
        pairs = _additive(pairs, like.dtype)
        pairs = pairs[None, None] if pairs.ndim == 2 else pairs.unflatten(0, (batch, heads))
    return _Masks(pairs, None if padding is None else padding[:, None, None], False)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)
    if not mask.is_floating_point():
        raise Refused(f"A mask must be bool (True hides a key) or floating point, not {mask.dtype}.")
    return mask.to(dtype)
