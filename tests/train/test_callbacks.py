"""`callbacks=`, compared with how transformers' Trainer calls the same callback."""

import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

import longspan
from longspan import Refused
from longspan.runs.names import checkpoints_in
from tests.helpers import read_log, tiny_model

EVENTS = ["train_begin", "epoch_begin", "step_begin", "step_end", "evaluate", "save", "epoch_end", "train_end"]


class Recorder(TrainerCallback):
    def __init__(self):
        self.events, self.logs = [], []
        for event in EVENTS:
            setattr(self, f"on_{event}", lambda _, state, *__, event=event, **___: self.note(event, state))

    def note(self, event, state):
        self.events.append((event, state.global_step))

    def on_log(self, args, state, control, logs, model, processing_class, **_):
        self.logs.append(logs | {"global_step": state.global_step})


def test_events_come_in_the_trainers_order(options, tmp_path):
    ours, theirs, steps = Recorder(), Recorder(), {"max_steps": 4, "save_steps": 2, "eval_steps": 2}
    result = longspan.sft(**options | steps, val_dataset=options["dataset"], callbacks=[ours])
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(4))] * 5
    arguments = TrainingArguments(tmp_path / "stock", 2, eval_strategy="steps", use_cpu=True, **steps)
    Trainer(tiny_model(), arguments, train_dataset=rows, eval_dataset=rows, callbacks=[theirs]).train()
    assert ours.events == theirs.events
    assert ours.logs == read_log(result.output_dir, "global_step")


class Steering(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_evaluate = state.global_step == 1
        control.should_training_stop = state.global_step == 3

    def on_substep_end(self, *_, **__):
        pass


def test_a_callback_validates_saves_and_stops(options, capsys):
    result = longspan.sft(**options, val_dataset=options["dataset"], callbacks=[Steering])
    assert [path.name for path in checkpoints_in(result.output_dir)] == ["checkpoint-3", "checkpoint-1"]
    assert [line["global_step"] for line in read_log(result.output_dir, "eval_loss")] == [1]
    printed = capsys.readouterr().out
    assert "after step 3 of 4: a callback asked for it" in printed
    assert "Steering: longspan never calls on_substep_end" in printed


def test_transformers_own_early_stopping_works(options):
    options |= {"val_dataset": options["dataset"], "eval_steps": 1, "max_steps": 9, "load_best_model_at_end": True}
    result = longspan.sft(**options | {"learning_rate": 0}, callbacks=[EarlyStoppingCallback(2)])
    assert [path.name for path in checkpoints_in(result.output_dir)] == ["checkpoint-3", "checkpoint-1"]


def test_a_callback_that_raises_loses_no_step(options):
    class Broken(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            assert state.global_step < 2, "the user's own"

    with pytest.raises(AssertionError, match="the user's own"):
        longspan.sft(**options, callbacks=[Broken()])
    assert [path.name for path in checkpoints_in(options["output_dir"])] == ["checkpoint-2"]


def test_callbacks_that_could_not_be_called_are_refused(options):
    with pytest.raises(Refused, match="has a builtin_function_or_method"):
        longspan.sft(**options, callbacks=[print])
    with pytest.raises(Refused, match="with torchrun"):
        longspan.sft(**options, callbacks=[Steering()], sequence_parallel_size=2)
