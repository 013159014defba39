"""Gives an objective that samples replies what it needs: the model, and the frozen models beside it."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from longspan.engine.selfcheck.parity import check_generation
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.launch.world import World
from longspan.models.build import load_model
from longspan.models.frozen import Frozen, frozen_blueprint, reward_blueprint
from longspan.models.rope import check_positions
from longspan.objectives.actor import Actor
from longspan.objectives.base import encoder_for
from longspan.objectives.frozen_head import FrozenHead
from longspan.objectives.online import Online
from longspan.objectives.reward_model import RewardModel
from longspan.runs.names import INPUTS
from longspan.scores.functions import Function
from longspan.train.checkpoints.space import cannot_write
from longspan.train.reference import identity_of
from longspan.train.setup import Setup
from longspan.utils.errors import Refused, first_line

_START = "adapter_at_start.safetensors"  # in the run's inputs/ folder


class OnlineRun:
    def __init__(self, objective: Online, setup: Setup, world: World, functions: dict[str, Function]) -> None:
        """Check all that can be checked before the weights load. `functions` are the rewards given in Python."""
        assert setup.blueprint
        self._objective, self._setup, self._world = objective, setup, world
        check_generation(setup.blueprint.skeleton)
        objective.check_data(setup.data, functions)
        self._second, self._rewarding = frozen_blueprint(setup.blueprint), reward_blueprint(setup.blueprint)
        self._start: dict[str, Tensor] = {}
        self.facts: dict[str, Any] = {}  # what every checkpoint records
        longest = int(setup.data.train.lengths.max())
        if second := self._second:
            check_positions(second.source.config, longest, second.options)
        if self._rewarding and longest > (limit := self._rewarding.options.max_length or longest):
            raise Refused(
                f"A prompt with its reply may have {longest:,} tokens, and --reward_model takes {limit:,}. Lower "
                "--max_completion_length or --max_length, or train the reward model with --rope_scaling yarn."
            )
        for key, name, blueprint in (
            ("frozen", "reference or the teacher", self._second),
            ("reward_model", "reward model", self._rewarding),
        ):
            if blueprint:
                self.facts[key] = world.everyone.gather(identity_of(blueprint) if world.leads else None)[0]
            if setup.resumed and setup.resumed.state.get(key) != self.facts.get(key):
                raise Refused(f"The {name} has changed since this run began. Restore it, or start a new run.")

    def attach(self, model: nn.Module) -> None:
        """Call this before a checkpoint is restored, while `model` has the adapter that the run began with."""
        setup, source = self._setup, self._setup.source
        stops = {*source.stop_tokens, getattr(source.tokenizer, "eos_token_id", None), *setup.encoder.stop_tokens()}
        stop_tokens = sorted(token for token in stops if token is not None)
        self._objective.actor = Actor(
            model,
            self._frozen(model),
            self._reward_model(),
            setup.encoder,
            stop_tokens,
            setup.options,
            self._world,
            setup.layout,
        )

    def keep_start(self, run: Path) -> None:
        """Keep a copy of the adapter that the run began with, because resuming must not depend on that folder."""
        if self._start and self._setup.options.adapters and not (path := run / INPUTS / _START).exists():
            try:
                path.parent.mkdir(mode=0o700, exist_ok=True)
                save_file(self._start, partial := path.with_name(".partial"))
                partial.replace(path)
            except (OSError, SafetensorError) as error:
                raise cannot_write(str(path), run, OSError(None, first_line(error))) from error

    def _frozen(self, model: nn.Module) -> Frozen | None:
        setup, options = self._setup, self._setup.options
        if second := self._second:
            assert setup.tiling
            loaded, _ = load_model(
                second.source,
                second.options,
                second.placement,
                setup.layout,
                quiet=not self._world.leads,
                parallelism=Parallelism.for_training(setup.layout, second.grid),
                budget=setup.tiling.estimator.budget,
                trains=False,
            )
            return Frozen(loaded)
        if not (options.beta or "teacher_model" in options.objective.flags):
            return None
        self._start = {name: x.detach().to("cpu", copy=True) for name, x in model.named_parameters() if x.requires_grad}
        if setup.resumed and options.adapters:  # `model` has the checkpoint's adapter
            self._start = self._kept_start(setup.resumed.folder.parent / INPUTS / _START)
        return Frozen.as_begun(model, self._start)

    def _reward_model(self) -> RewardModel | None:
        if not (self._rewarding and self._world.leads):
            return None
        assert self._setup.tiling
        blueprint, budget = self._rewarding, self._setup.tiling.estimator.budget
        source, options = blueprint.source, blueprint.options
        loaded, _ = load_model(source, options, blueprint.placement, quiet=True, budget=budget, trains=False)
        encoder = encoder_for(source, options, self._setup.started)
        return RewardModel(FrozenHead(loaded, blueprint), encoder)

    def _kept_start(self, path: Path) -> dict[str, Tensor]:
        try:
            found = load_file(path) if self._world.leads else None
        except (OSError, SafetensorError):
            found = None
        if (found := self._world.everyone.gather(found)[0]) is None:
            raise Refused(
                f"{path} is missing or damaged, and holds the adapter that this run is compared with. Restore the "
                "run's whole folder, or start a new run with this checkpoint as --adapters."
            )
        return found
