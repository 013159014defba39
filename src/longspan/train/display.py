"""What a run shows while it trains."""

import math
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from longspan.dataset.batches import Steps
from longspan.runs.events import Listener, Record
from longspan.utils.devices import GIB, peak_memory
from longspan.utils.terminal import Bar, Terminal
from longspan.utils.text import percent

_PLAIN_INTERVAL = 30  # seconds between progress lines where there is no terminal to draw a bar on
_BAR_INTERVAL = 0.5
_QUOTE_INTERVAL, _QUOTED = 60, 300  # a sampled reply is shown after this many seconds, with up to this many characters


class Bystander(Listener):
    """The listener of every rank but the main process. It only announces a checkpoint saved after a failure."""

    def saved(self, checkpoint: Path) -> None:
        Terminal().say(f"saved {checkpoint}")


class Display(Listener):
    """Shows a progress bar that moves with every tile, and prints a line for every logged step."""

    def __init__(
        self, terminal: Terminal, device: torch.device, steps: Steps, step: int, computed_share: float = 1.0
    ) -> None:
        """`computed_share` estimates the fraction of tokens that prefix sharing leaves to compute.

        The bar shows this estimate until a step logs the measured value.
        """
        self._computed = _computed(computed_share)
        self._device, self._total = device, steps.total
        self._planned_tokens = steps.tokens(steps.total) - steps.tokens(step)
        self._visible = ExitStack()
        self._bar = Bar(terminal.console, "", steps.total, self._visible, _PLAIN_INTERVAL)
        self._started, self._shown, self._quoted = time.monotonic(), -math.inf, -math.inf

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self._visible.close()

    def progress(self, steps: float, tokens: float) -> None:
        if time.monotonic() - self._shown < min(_BAR_INTERVAL, _PLAIN_INTERVAL):  # reading peak memory takes CPU time
            return
        self._shown = time.monotonic()
        elapsed = max(self._shown - self._started, 1e-9)
        seconds = elapsed * (self._planned_tokens - tokens) / max(tokens, 1e-3)
        left = timedelta(seconds=round(min(seconds, timedelta.max.days * 86400)))
        step = max(1, math.ceil(steps))
        self._bar.show(
            f"working on step {step} of {self._total} ({steps - step + 1:.0%} of this step)  "
            f"{tokens / elapsed:,.0f} tokens/s{self._computed}  {peak_memory(self._device) / GIB:.2f} GiB  {left} left",
            steps,
        )

    def validating(self, share: float) -> None:
        self._bar.show(f"validating ({share:.0%} done)")

    def logged(self, record: Record) -> None:
        self._started += record.get("eval_runtime") or 0  # tokens/s and the time left exclude validation
        formats = {
            "loss": "loss {:.4f}",
            "token_acc": "acc {:.3f}",
            "accuracy": "acc {:.3f}",
            "rewards/accuracies": "reward_acc {:.3f}",
            "rewards/margins": "margin {:.3g}",
            "reward": "reward {:.3f}",
            "kl": "kl {:.2g}",
            "completions/mean_length": "length {:.0f}",
            "grad_norm": "grad_norm {:.3g}",
            "learning_rate": "lr {:.2e}",
            "tokens_per_second": "{:,.0f} tokens/s",
            "memory_allocated": "{:.2f} GiB",
            "comm_share": "comm {:.0%}",
            "eval_loss": "eval_loss {:.4f}",
            "eval_reward": "eval_reward {:.3f}",
            "eval_token_acc": "eval_acc {:.3f}",
            "eval_accuracy": "eval_acc {:.3f}",
            "eval_rewards/accuracies": "eval_reward_acc {:.3f}",
            "eval_rewards/margins": "eval_margin {:.3g}",
        }
        if "computed_share" in record:
            self._computed = _computed(record["computed_share"] or 1)
            formats["tokens_per_second"] += self._computed
        values = {name: float("nan") if value is None else value for name, value in record.items()}
        parts = [form.format(values[name]) for name, form in formats.items() if name in values]
        parts += [f"{name} {value:.4f}" for name, value in values.items() if re.fullmatch("eval_.+_loss", name)]
        self._bar.print("  ".join([f"step {record['global_step']}/{self._total}", *parts]))

    def sampled(self, step: int, replies: Sequence[dict[str, Any]]) -> None:
        if time.monotonic() - self._quoted >= _QUOTE_INTERVAL:
            self._quoted, reply = time.monotonic(), replies[0]
            reward = "" if reply.get("reward") is None else f" (reward {reply['reward']:.3g})"
            text = " ".join(reply["completion"].split())
            self._bar.print(f"a reply in step {step}{reward}: {text[:_QUOTED]}{'…' * (len(text) > _QUOTED)}")

    def saved(self, checkpoint: Path) -> None:
        self._bar.print(f"saved {checkpoint}")


def _computed(share: float) -> str:
    return f" ({percent(share)} computed)" if share < 1 else ""
