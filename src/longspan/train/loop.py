"""The training loop."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from longspan.batch.row import Row
from longspan.dataset.batches import Steps, in_parts
from longspan.dataset.rows import Rows
from longspan.dataset.sharing.calls import Call, SharingRules, plan_calls
from longspan.launch.world import World
from longspan.models.runner import choose_runner, trace_ahead
from longspan.objectives.base import Forward, Objective, Scores, StepLoss
from longspan.objectives.scoring import Scorer, own_calls
from longspan.options.schema import TrainOptions
from longspan.parallel.fsdp_hooks import reshard
from longspan.parallel.layout import Layout
from longspan.runs.events import Listener, Record
from longspan.train.cadence import Cadence
from longspan.train.checkpoints.manager import CheckpointManager
from longspan.train.checkpoints.space import cannot_write
from longspan.train.optim.optimizer import Optimizer
from longspan.train.reporting.callbacks import Callbacks
from longspan.train.results import PassResult, StepResult, mean_loss, mean_metrics
from longspan.train.retry import retried
from longspan.utils.devices import GIB, peak_memory
from longspan.utils.errors import Failed
from longspan.utils.notices import notify

_VALIDATION_BATCHES = 32  # validation reads at least this many batches per data-parallel group at a time


@dataclass
class Loop:
    """The training loop, which every rank runs.

    Each decision uses only values that all ranks have shared, so all ranks take the same branches.
    """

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
    objective: Objective
    tokens: int = 0
    _running: Call = field(default_factory=lambda: Call([], 0))  # the model call that is running, or the last one
    validation_sets: Mapping[str, Rows] = field(default_factory=dict)  # `validation` by data set, if several
    sharing: SharingRules | None = None  # None: shared prefixes are computed again for each row
    reference: Scores = field(default_factory=dict)  # the reference model's scores, if the objective needs them
    cadence: Cadence | None = None  # for a resumed run, includes the earlier validations' scores
    resumed_from: Path | None = None
    callbacks: Sequence[TrainerCallback] = ()
    tokenizer: Any = None  # for the callbacks
    was_interrupted: bool = False  # a signal stopped the run before its last step
    _unlogged: list[StepResult] = field(default_factory=list)

    @property
    def step(self) -> int:
        """The number of steps finished."""
        return self.checkpoints.step

    @cached_property
    def _cadence(self) -> Cadence:
        return self.cadence or Cadence(self.options, self.steps.per_epoch, self.steps.total)

    @cached_property
    def _callbacks(self) -> Callbacks:
        return Callbacks(self.callbacks, self._cadence, self.world, model=self.model, processing_class=self.tokenizer)

    def run(self) -> Path:
        """Train until the last step, an early stop or a request to stop. Returns the checkpoint of the final step."""
        if self.options.is_tiled:
            self._trace_ahead()
        else:  # the engine sends a heartbeat after every tile; the stock model needs hooks to send any
            for layer in (x for each in self.model.modules() if isinstance(each, nn.ModuleList) for x in each):
                layer.register_forward_pre_hook(lambda *_: self.world.heartbeat.beat())
        self._callbacks.move_to(self.step, self.steps.epoch(self.step))
        self._callbacks.note_best()
        self._callbacks.call("on_init_end")
        self._callbacks.call("on_train_begin")
        # Validate first for --eval_on_start, or if a signal stopped the run just before a validation was due.
        if self.validation and self._cadence.validates(self.step):
            self.validate()
        checkpoint, first = self.resumed_from if self._cadence.has_stalled else None, self.step
        while not checkpoint:
            if self.step == first or self.step % self.steps.per_epoch == 0:
                self._callbacks.call("on_epoch_begin")
            self._callbacks.call("on_step_begin")
            checkpoint = self._after(self._train_step())
            if checkpoint or self.step % self.steps.per_epoch == 0:
                self._callbacks.call("on_epoch_end")
        self._callbacks.call("on_train_end")
        return checkpoint

    def _trace_ahead(self) -> None:
        """Trace the first step's memory use before the stall timeout applies. On a slow CPU a trace takes seconds."""
        with self.world.heartbeat.unhurried():
            rows = [] if self.options.objective.samples else self.steps.rows(self.step)  # replies are not known yet
            hands = (
                self._hands(rows, self.options.per_device_train_batch_size) if rows else [[]] * self.layout.data_size
            )
            for call in own_calls(hands, self.layout, self.options.shard != "none"):
                is_plain = not self.options.objective.compares and all(row.weights is None for row in call.rows)
                trace_ahead(self.model, call.computed, ends_in_loss=is_plain)

    def _after(self, result: StepResult) -> Path | None:
        """After a step, log, validate and save if each is due. Returns the checkpoint if the run ends here."""
        cadence, callbacks, step = self._cadence, self._callbacks, self.step
        self._unlogged.append(result)
        self.was_interrupted = result.stop and step < self.steps.total
        callbacks.move_to(step, self.steps.epoch(step))
        callbacks.call("on_step_end")
        asked = callbacks.take_requests()
        validates = not self.was_interrupted and bool(self.validation) and (asked.validation or cadence.validates(step))
        may_end = result.stop or asked.stop or (validates and self.options.early_stop_interval)
        if cadence.logs(step) or asked.log or may_end:
            self._log(self._summarise(self._unlogged))
            self._unlogged.clear()
        eval_loss = self.validate() if validates else None
        asked_since = callbacks.take_requests()
        ends = step == self.steps.total or result.stop or asked_since.stop or cadence.has_stalled
        in_turn = ends or cadence.saves(step) or asked.save or asked_since.save
        if not (in_turn or result.is_overdue or cadence.saves_as_best(step)):
            return None
        checkpoint = self.checkpoints.save(eval_loss, timed=not in_turn)
        callbacks.call("on_save", checkpoint=checkpoint)
        return checkpoint if ends or callbacks.take_requests().stop else None

    def validate(self) -> float:
        start, tokens, done = time.perf_counter(), int(self.validation.tokens().sum()), 0

        def report(more: float) -> None:
            for listener in self.listeners:
                listener.validating((done + more) / tokens)

        self.model.eval()
        batch, sets = self.options.per_device_eval_batch_size, self.validation_sets or {"": self.validation}
        results: dict[str, list[PassResult]] = {name: [] for name in sets}
        for name, rows in sets.items():
            with self.checkpoints.saving_on_failure():
                parts = in_parts(rows, _VALIDATION_BATCHES * batch * self.layout.data_size)
            for numbers in parts:
                with self.checkpoints.saving_on_failure():
                    part: Sequence[Row] = [rows[at] for at in numbers]
                with torch.no_grad():
                    results[name].append(self._pass(part := self.objective.rollout(part, None), batch, report))
                done += sum(map(len, part))
        self.model.train()
        reshard(self.model)
        every = [result for each in results.values() for result in each]
        record = {"loss": mean_loss(every), **{f"{x}_loss": mean_loss(results[x]) for x in self.validation_sets}}
        record |= mean_metrics([x.metrics for x in every], self.objective) | {"runtime": time.perf_counter() - start}
        logged = self._log({f"eval_{name}": value for name, value in record.items()})
        self._cadence.validated(self.step, logged)
        self._callbacks.validated(logged)
        return record["loss"]

    def _train_step(self) -> StepResult:
        start, heartbeat, everyone = time.perf_counter(), self.world.heartbeat, self.world.everyone
        heartbeat.take_waited()  # reset the timer of collectives, so that it counts only this step
        with self.checkpoints.saving_on_failure():
            given = self.steps.rows(self.step)
        rows = self.objective.rollout(given, self.step)
        if replies := self.objective.completions(rows):
            self._tell(lambda listener: listener.sampled(self.step + 1, replies))
        tokens, labelled = sum(map(len, rows)), sum(row.trained for row in rows)

        def report(done: float) -> None:
            for listener in self.listeners:
                listener.progress(self.step + done / tokens, self.tokens + done)

        for left in reversed(range(self.objective.updates)):
            (loss, _, metrics, computed), norm = self._update(rows, report, ends_step=not left)
        self.tokens += tokens
        # Each rank divides its wait by its own step time. Ranks start a step at different moments, so one rank's wait
        # can be longer than another rank's whole step.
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
            correct=round(metrics.get("token_acc", (0, 0))[0]),
            labelled=labelled,
            tokens=tokens,
            grad_norm=norm,
            seconds=time.perf_counter() - start,
            comm_share=statistics.fmean(shares),
            memory=max(memory),
            stop=any(stop),
            is_overdue=any(overdue),
            computed=computed,
            metrics=metrics,
        )

    def _update(
        self, rows: Sequence[Row], report: Callable[[float], None], ends_step: bool
    ) -> tuple[PassResult, float]:
        """Update the weights once. Returns the pass's result, and the gradient's norm."""
        while True:
            # Dropout depends on the seed, the step and the layout alone, so a resumed run draws the same masks.
            torch.manual_seed(self.options.seed * 1_000_003 + self.step + 1 + self.layout.data_rank * 2_654_435_761)
            result = self._pass(rows, self.options.per_device_train_batch_size, report)
            if not math.isfinite(result.loss):
                raise self._not_finite("loss", rows)
            self.optimizer.sum_gradients()
            self._wait_for_device()
            # GaLore's matrix decompositions can take minutes, which must not count as a stall.
            with self.checkpoints.lock, self.world.heartbeat.unhurried(self.options.use_galore):
                norm = self.optimizer.step(self.step) if any(row.trained for row in rows) else 0.0
                if math.isfinite(norm):
                    self.checkpoints.step += ends_step
                    return result, norm
            if not self.optimizer.can_retry:
                raise self._not_finite("gradient", rows)
            notify(f"Step {self.step + 1} overflowed float16; repeating it at a lower loss scale.")

    def _wait_for_device(self) -> None:
        """Wait for the GPU before taking the checkpoint lock.

        If a collective hangs, this thread must block here. Blocking while it holds the lock would keep the watchdog
        from saving an emergency checkpoint.
        """
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _pass(self, rows: Sequence[Row], batch_size: int, report: Callable[[float], None]) -> PassResult:
        """Compute the mean loss of `rows`, and backpropagate it when training.

        This rank runs only its data-parallel group's rows, and only its own slices of them. Its gradients cover just
        that part, and still have to be summed over the ranks.
        """
        options, labelled = self.options, sum(row.trained for row in rows)
        score = Scorer(self.model, options, self.world, self.layout, self.sharing)
        loss = self.objective.step_loss(rows, score, self.reference)
        hands = self._hands(rows, batch_size)
        own_tokens = sum(call.computed for call in hands[self.layout.data_rank])
        everyones = sum(map(len, rows)) / max(1, own_tokens)  # scales this group's progress to that of all groups

        def run() -> list[float]:
            calls = own_calls(hands, self.layout, options.shard != "none")
            return self._calls(calls, loss, labelled, lambda done: report(min(done, own_tokens) * everyones))

        # Retry after running out of memory only if this rank works alone. Ranks that share a row or weights are already
        # waiting in a collective when one of them fails, and cannot be told to start again.
        if options.is_tiled and options.ranks_per_row == 1 and options.shard == "none":
            own = retried(run, self.model, lambda: self._running)
        else:
            own = run()
        report(sum(map(len, rows)))
        own = [0.0] * len(own) if self.layout.tensor.rank else own
        total, *sums = map(sum, self.world.everyone.compare(own, self.device))
        metrics = {name: (x, count) for x, (name, count) in zip(sums, loss.counts.items(), strict=True)} | dict(
            loss.known
        )
        return PassResult(total, loss.weight, metrics, sum(call.computed for hand in hands for call in hand))

    def _hands(self, rows: Sequence[Row], batch_size: int) -> list[list[Call]]:
        """Divide `rows` among the data-parallel groups. Returns a list of model calls for each group."""
        rules = self.sharing and replace(self.sharing, keeps_batches=bool(self._balance_coefficient))
        return self.objective.calls(rows, lambda each: plan_calls(each, batch_size, self.layout.data_size, rules))

    @property
    def _balance_coefficient(self) -> float:
        return self.options.router_aux_loss_coef if self.model.training else 0.0

    def _calls(
        self, calls: Sequence[Call], step_loss: StepLoss, labelled: int, report: Callable[[float], None]
    ) -> list[float]:
        """Run `calls`. Returns this rank's part of the loss, followed by its part of each metric's sum."""
        totals, done = [0.0] * (1 + len(step_loss.counts)), 0

        def advance(share: float) -> None:
            self.world.heartbeat.beat()
            report(done + share * self._running.computed)

        for number, call in enumerate(calls, 1):
            self._running = call
            loss, sums = self._call(call, step_loss, labelled, advance)
            if loss.requires_grad:
                self.optimizer.backward(loss)
            totals = [x + y for x, y in zip(totals, [loss.item(), *sums.flatten().tolist()], strict=True)]
            advance(1)
            done += call.computed
            if loss.requires_grad and number < len(calls) and self._has_overflowed():
                break  # the step will be repeated, so running its remaining rows would waste time
        return totals

    def _has_overflowed(self) -> bool:
        """Whether an fp16 gradient has overflowed, on any rank that makes the same model calls as this rank."""
        if not self.optimizer.can_retry:
            return False
        found = self.optimizer.has_overflowed()
        groups = [self.layout.sequence, self.layout.tensor] if self.options.shard == "none" else [self.world.everyone]
        for ranks in groups:
            found = any(ranks.compare([found], self.device)[0])
        return found

    def _call(
        self, call: Call, loss: StepLoss, labelled: int, on_progress: Callable[[float], None]
    ) -> tuple[Tensor, Tensor]:
        ranks, balance = self.layout.sequence.size, self._balance_coefficient
        return loss.of(Forward(self.model, choose_runner(self.options), call, labelled, balance, ranks, on_progress))

    def _summarise(self, results: list[StepResult]) -> Record:
        seconds, norm = sum(each.seconds for each in results), results[-1].grad_norm
        waited = sum(each.comm_share * each.seconds for each in results)
        return {
            "loss": statistics.fmean([each.loss for each in results if each.labelled] or [0.0]),
            "grad_norm": norm,
            "learning_rate": self.optimizer.learning_rate(self.step - 1),
            **mean_metrics([each.metrics for each in results], self.objective),
            "tokens_per_second": sum(each.tokens for each in results) / seconds,
            "computed_share": sum(each.computed for each in results) / sum(each.tokens for each in results),
            "step_time": seconds / len(results),
            "memory_allocated": results[-1].memory / GIB,
            **({"comm_share": waited / seconds} if self.world.everyone.size > 1 else {}),
        }

    def _log(self, values: Record) -> Record:
        # A validation loss can be NaN, which JSON cannot hold.
        finite = {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}
        record: Record = {"global_step": self.step, "epoch": self.steps.epoch(self.step), **finite}
        self._tell(lambda listener: listener.logged(record))
        self._callbacks.logged(record)
        return record

    def _tell(self, event: Callable[[Listener], None]) -> None:
        with self.checkpoints.saving_on_failure():
            try:
                for listener in self.listeners:
                    event(listener)
            except OSError as error:
                raise cannot_write("the log", self.checkpoints.folder, error) from error

    def _not_finite(self, what: str, rows: Sequence[Row]) -> Failed:
        self.checkpoints.save_before_failing()
        return Failed(
            f"The {what} of step {self.step + 1} is not finite, so training stopped before the update. "
            f"Lower --learning_rate, avoid float16, or check the step's rows: {'; '.join(row.place for row in rows)}."
        )
