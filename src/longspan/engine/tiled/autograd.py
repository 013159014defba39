"""How the engine's stages appear to autograd.

The embedding, each layer and the head are one autograd node each. A dummy scalar, the **link**, chains the nodes so
that they run in order. Hidden states and their gradients travel through the store, not through the graph.

A node takes its trainable parameters as inputs and returns their gradients once, so gradient hooks (DDP's too) fire
once however many tiles there are.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from longspan.attention.kernel import sum_dtype
from longspan.parallel.ranks import Ranks
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped_item

Gradients = Sequence[Tensor | None]


def trainable(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    """The parameters that this call must find gradients for."""
    return [parameter for parameter in parameters if parameter.requires_grad and torch.is_grad_enabled()]


def node(
    value: Tensor, link: Tensor | None, inputs: Sequence[Tensor], backward: Callable[[Tensor], Gradients]
) -> Tensor:
    """Return `value` as the output of a new autograd node.

    `backward` takes the gradient of `value` and returns the gradients of `inputs`. It runs before the backward pass of
    the node that made `link`.
    """
    return _Node.apply(value, backward, link, *inputs)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, backward: Any, link: Tensor | None, *inputs: Tensor) -> Tensor:
        ctx.pending = backward
        ctx.save_for_backward(link, *inputs)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Drop the reference to the stage, so that its memory is freed even if the caller keeps the loss.
        backward, ctx.pending = ctx.pending, None
        if backward is None:
            raise RuntimeError("A tiled loss can be backpropagated only once. Call the model again for a new loss.")
        link, *_ = ctx.saved_tensors  # raises if a parameter was changed in place since the forward pass
        return None, None, None if link is None else torch.zeros_like(link), *backward(grad)


class GradientSums:
    """Sums gradients over tiles in fp32, on detached aliases that share their data with the original tensors.

    Backpropagating to the parameters themselves would fire their hooks for every tile, and would sum in the parameters'
    dtype, such as bf16.
    """

    def __init__(self, originals: Sequence[Tensor]) -> None:
        self.aliases = [nn.Parameter(original.detach()) for original in originals]
        self._alias_of = {id(original): alias for original, alias in zip(originals, self.aliases, strict=True)}
        for alias in self.aliases:
            alias.grad_dtype = sum_dtype(alias.dtype)

    @contextmanager
    def installed(self, root: nn.Module) -> Iterator[None]:
        """Replace the parameters of `root` with their aliases for the length of the `with` block."""
        if not self.aliases:
            yield
            return
        with ExitStack() as stack:
            for module in root.modules():
                for name, parameter in list(module._parameters.items()):
                    if (alias := self._alias_of.get(id(parameter))) is not None:
                        stack.enter_context(swapped_item(module._parameters, name, alias))
            yield

    def fill(self, but: Container[int] = ()) -> None:
        """Give a zero gradient to each alias that has none, except where the original's `id()` is in `but`."""
        for original, alias in self._alias_of.items():
            if alias.grad is None and original not in but:
                alias.grad = torch.zeros_like(alias, dtype=alias.grad_dtype)

    def take(self, ranks: Ranks) -> list[Tensor | None]:
        """Return and clear the gradients, summed over tiles and ranks. An unused tensor gets None.

        Clearing leaves no other reference to a gradient, so autograd can use it as `.grad` without a copy.
        """
        sums = [alias.grad for alias in self.aliases]
        for alias in self.aliases:
            alias.grad = None
        return ranks.sum_gradients(sums, self.aliases)


def check_leaves(results: Iterable[Tensor], known: Iterable[Tensor]) -> None:
    """Refuse `results` that depend on a trainable tensor that is not in `known`.

    A stage's node returns gradients only for its inputs, so that tensor's gradient would be lost.
    """
    allowed = {id(x) for x in known}
    results = [x for x in results if x.requires_grad]
    leaves = [x for x in results if x.grad_fn is None]
    nodes = [x.grad_fn for x in results if x.grad_fn is not None]
    seen = set(nodes)
    while nodes:
        present = nodes.pop()
        if hasattr(present, "variable"):
            leaves.append(present.variable)
        for earlier, _ in present.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    for leaf in leaves:
        if id(leaf) not in allowed:
            raise Refused(
                f"A hook or a patched forward uses a trained tensor of shape {tuple(leaf.shape)} from outside its own "
                "module. In tiles that tensor would get no gradient. Register it as a parameter of the hooked module, "
                "and read it from there. Otherwise run the model unprepared."
            )
