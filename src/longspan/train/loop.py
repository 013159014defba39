"""The training loop."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from longspan.data.batches import Steps, collate, in_parts
from longspan.data.row import Row
from longspan.data.rows import Rows
from longspan.data.sharing.calls import Call, SharingRules, plan_calls
from longspan.deprecated.aliases import keep_old_names
from longspan.devices import GIB, peak_memory
from longspan.engine.hf.structure import text_config
from longspan.errors import Failed
from longspan.labels import IGNORE
from longspan.launch.world import World
from longspan.options.schema import TrainOptions
from longspan.parallel.layout import Layout
from longspan.runners.base import Batch, Runner
from longspan.runners.choose import choose_runner
from longspan.runners.tiled import tree_batch
from longspan.train.checkpoint_manager import CheckpointManager
from longspan.train.checkpoints.space import cannot_write
from longspan.train.events import Listener, Record
from longspan.train.optim.optimizer import Optimizer
from longspan.train.retry import retried

_VALIDATION_BATCHES = 32  # for each data-parallel group, that are read and dealt out at once, at least
_IDLE_CALL = Call([Row(np.zeros(1, np.int32), np.full(1, IGNORE, np.int32), "")], 1)


class StepResult(NamedTuple):
    """Of one step, over all ranks. Without labels it has no loss."""

    loss: float
    correct: int
    labelled: int
    tokens: int
    grad_norm: float
    seconds: float
    comm_share: float  # of a rank's own time for the step, what it spent in collectives: the ranks' mean
    memory: float  # peak bytes of the largest rank
    stop: bool  # some rank was asked to
    is_overdue: bool = False  # a checkpoint, by some rank's clock
    computed: int = 0  # tokens, of which those that rows share count once


@dataclass
class Loop:
    """Every rank runs it, and takes the same turns: each decision rests on what all ranks have been told."""

    model: nn.Module
    device: torch.device
    optimizer: Optimizer
    steps: Steps
    validation: Rows
    options: TrainOptions
    listeners: Sequence[Listener]
    checkpoints: CheckpointManager
    signalled: Callable[[], bool]
    world: World
    layout: Layout
    tokens: int = 0
    _call_tokens: int = 0  # of the present call
    validation_sets: Mapping[str, Rows] = field(default_factory=dict)  # into which `validation` falls, if several
    sharing: SharingRules | None = None  # None runs the rows apart

    @property
    def step(self) -> int:
        """Steps finished."""
        return self.checkpoints.step

    @cached_property
    def _runner(self) -> Runner:
        return choose_runner(self.options)

    def run(self) -> Path:
        """Train to the last step, or until asked to stop. Returns the checkpoint saved there."""
        self._runner.watch_layers(self.model, self.world.heartbeat.beat)
        options, unlogged = self.options, []
        if options.eval_on_start and self.validation and self.step == 0:
            self.validate()
        while True:
            unlogged.append(self._train_step())
            last, stopping = self.step == self.steps.total, unlogged[-1].stop
            is_overdue = unlogged[-1].is_overdue
            if last or stopping or self.step == 1 or self.step % options.logging_steps == 0:
                self._log(self._summarise(unlogged))
                unlogged.clear()
            is_due = last or (not stopping and self.step % (options.eval_steps or math.inf) == 0)
            eval_loss = self.validate() if self.validation and is_due else None
            if last or stopping:
                return self.checkpoints.save(eval_loss)
            if self.step % options.save_steps == 0:
                self.checkpoints.save(eval_loss)
            elif is_overdue:
                self.checkpoints.save(eval_loss, timed=True)

    def validate(self) -> float:
        start, tokens, labelled = time.perf_counter(), int(self.validation.lengths.sum()), self.validation.trained.sum()
        done, correct, losses = 0, 0, {}

        def report(more: float) -> None:
            for listener in self.listeners:
                listener.validating((done + more) / tokens)

        self.model.eval()
        batch, sets = self.options.per_device_eval_batch_size, self.validation_sets or {"": self.validation}
        size = _VALIDATION_BATCHES * batch * self.layout.data_size
        for name, rows in sets.items():
            losses[name] = 0.0
            with self.checkpoints.saving_on_failure():
                parts = in_parts(rows, size)
            for numbers in parts:
                with self.checkpoints.saving_on_failure():
                    part = [rows[at] for at in numbers]
                with torch.no_grad():
                    loss, hits, _ = self._pass(part, int(labelled), batch, report)
                done, correct, losses[name] = done + sum(map(len, part)), correct + hits, losses[name] + loss
        self.model.train()
        loss = sum(losses.values())
        each = {
            f"eval_{x}_loss": float(losses[x] * labelled / y.trained.sum()) for x, y in self.validation_sets.items()
        }
        runtime = time.perf_counter() - start
        self._log({"eval_loss": loss, **each, "eval_token_acc": float(correct / labelled), "eval_runtime": runtime})
        return loss

    def _train_step(self) -> StepResult:
        start, heartbeat, everyone = time.perf_counter(), self.world.heartbeat, self.world.everyone
        heartbeat.take_waited()  # what came before is no part of this step
        with self.checkpoints.saving_on_failure():
            rows = self.steps.rows(self.step)
        tokens, labelled = sum(map(len, rows)), sum(row.trained for row in rows)

        def report(done: float) -> None:
            for listener in self.listeners:
                listener.progress(self.step + done / tokens, self.tokens + done)

        while True:
            # Dropout depends on the seed, the step and the layout alone, so a resumed run draws the same masks.
            torch.manual_seed(self.options.seed * 1_000_003 + self.step + 1 + self.layout.data_rank * 2_654_435_761)
            loss, correct, computed = self._pass(rows, labelled, self.options.per_device_train_batch_size, report)
            if not math.isfinite(loss):
                raise self._not_finite("loss", rows)
            self.optimizer.sum_gradients()
            self._wait_for_device()
            with (
                self.checkpoints.lock,
                heartbeat.unhurried(self.options.use_galore),
            ):  # its decompositions can take minutes
                norm = self.optimizer.step(self.step) if labelled else 0.0
                if math.isfinite(norm):
                    self.checkpoints.step += 1
                    break
            if not self.optimizer.can_retry:
                raise self._not_finite("gradient", rows)
            warnings.warn(f"Step {self.step + 1} overflowed float16; repeating it at a lower loss scale.", stacklevel=1)
        self.tokens += tokens
        # Ranks do not begin a step together, so one's wait can be longer than another's whole step.
        share = heartbeat.take_waited() / (time.perf_counter() - start)
        is_asked = self.signalled() or heartbeat.asked_to_stop
        own = [share, peak_memory(self.device), is_asked, self.checkpoints.is_overdue, self.optimizer.is_whole]
        shares, memory, stop, overdue, whole = everyone.compare(own, self.device)
        if not all(whole):
            raise Failed(
                f"The update of step {self.step} left weights that are not finite, so they were not saved. "
                "Lower --learning_rate or --weight_decay, or avoid float16."
            )
        return StepResult(
            loss=loss,
            correct=correct,
            labelled=labelled,
            tokens=tokens,
            grad_norm=norm,
            seconds=time.perf_counter() - start,
            comm_share=statistics.fmean(shares),
            memory=max(memory),
            stop=any(stop),
            is_overdue=any(overdue),
            computed=computed,
        )

    def _wait_for_device(self) -> None:
        """A collective that never ends must hold up this thread before it takes the lock that a rescue needs."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _pass(
        self, rows: Sequence[Row], labelled: int, batch_size: int, report: Callable[[float], None]
    ) -> tuple[float, int, int]:
        """The summed loss of `rows` over `labelled`, backpropagated when training; the correct and the computed tokens.

        This rank takes its group's rows, and of those its slices. Its gradients are of that part alone.
        """
        rules = self.sharing and replace(self.sharing, keeps_batches=self._balances)
        hands = plan_calls(rows, batch_size, self.layout.data_size, rules)
        calls = list(hands[self.layout.data_rank])
        own_tokens = sum(call.computed for call in calls)
        everyones = sum(map(len, rows)) / max(1, own_tokens)  # tokens done, for each that this group computes
        if self.options.shard != "none":  # all groups gather the weights together, so all make as many calls
            calls += [_IDLE_CALL] * (max(map(len, hands)) - len(calls))

        def run() -> tuple[float, int]:
            return self._calls(calls, labelled, lambda done: report(min(done, own_tokens) * everyones))

        # Ranks that share rows or weights are inside a collective when one of them runs out, and cannot be called back.
        if self._runner.has_planner and self.options.ranks_per_row == 1 and self.options.shard == "none":
            own = retried(run, self.model, lambda: self._call_tokens)
        else:
            own = run()
        report(sum(map(len, rows)))
        totals, corrects = self.world.everyone.compare([0, 0] if self.layout.tensor.rank else own, self.device)
        return sum(totals), int(sum(corrects)), sum(call.computed for hand in hands for call in hand)

    @property
    def _balances(self) -> bool:
        return bool(self.options.router_aux_loss_coef) and self.model.training

    def _calls(self, calls: Sequence[Call], labelled: int, report: Callable[[float], None]) -> tuple[float, int]:
        total, correct, done = 0.0, 0, 0

        def advance(share: float) -> None:
            self.world.heartbeat.beat()
            report(done + share * self._call_tokens)

        for number, call in enumerate(calls, 1):
            self._call_tokens = call.computed
            loss, hits = self._call(call, labelled, advance)
            if loss.requires_grad:
                self.optimizer.backward(loss)
            total, correct = total + loss.item(), correct + int(hits)
            advance(1)
            done += self._call_tokens
            if loss.requires_grad and number < len(calls) and self._has_overflowed():
                break  # the step will be repeated, so its other rows would be wasted
        return total, correct

    def _has_overflowed(self) -> bool:
        """In fp16, on any of the ranks that make the same calls as this one."""
        if not self.optimizer.can_retry:
            return False
        found = self.optimizer.has_overflowed()
        groups = [self.layout.sequence, self.layout.tensor] if self.options.shard == "none" else [self.world.everyone]
        for ranks in groups:
            found = any(ranks.compare([found], self.device)[0])
        return found

    def _call(self, call: Call, labelled: int, on_progress: Callable[[float], None]) -> tuple[Tensor, Tensor]:
        rows, host = call.rows, torch.device("cpu")
        batch: Batch = tree_batch(rows, call.batches, host) if call.batches else collate(rows, host)
        if self._balances or getattr(text_config(self.model), "output_router_logits", False):
            batch["output_router_logits"] = self._balances
        share = sum(row.trained for row in rows) / labelled
        return self._runner.loss(self.model, batch, self.device, labelled, share, on_progress)

    def _summarise(self, results: list[StepResult]) -> Record:
        seconds, norm = sum(each.seconds for each in results), results[-1].grad_norm
        waited = sum(each.comm_share * each.seconds for each in results)
        return {
            "loss": statistics.fmean([each.loss for each in results if each.labelled] or [0.0]),
            "grad_norm": norm,
            "learning_rate": self.optimizer.learning_rate(self.step - 1),
            "token_acc": sum(each.correct for each in results) / max(1, sum(each.labelled for each in results)),
            "tokens_per_second": sum(each.tokens for each in results) / seconds,
            "computed_share": sum(each.computed for each in results) / sum(each.tokens for each in results),
            "step_time": seconds / len(results),
            "memory_allocated": results[-1].memory / GIB,
            **({"comm_share": waited / seconds} if self.world.everyone.size > 1 else {}),
        }

    def _log(self, values: Record) -> None:
        # JSON has no NaN, which a validation loss can be.
        finite = {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}
        with self.checkpoints.saving_on_failure():
            try:
                for listener in self.listeners:
                    listener.logged({"global_step": self.step, "epoch": self.steps.epoch(self.step), **finite})
            except OSError as error:
                raise cannot_write("the log", self.checkpoints.folder, error) from error

    def _not_finite(self, what: str, rows: Sequence[Row]) -> Failed:
        self.checkpoints.save_before_failing()
        return Failed(
            f"The {what} of step {self.step + 1} is not finite, so training stopped before the update. "
            f"Lower --learning_rate, avoid float16, or check its rows: {'; '.join(row.place for row in rows)}."
        )


keep_old_names(__name__)
