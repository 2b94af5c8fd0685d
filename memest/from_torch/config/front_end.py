"""The front end for a Hugging Face model that is given by its name, its config or its folder."""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch

from memest.errors import MemestError, OptionError, ShapeError
from memest.from_torch.config.architecture import Architecture, Task, architecture_of, stated_positions
from memest.from_torch.config.batches import holds_integers
from memest.from_torch.config.deepening import deepened
from memest.from_torch.config.images import with_images
from memest.from_torch.config.layer_pattern import LayerPattern, pattern_of, starts_alike, with_depth
from memest.from_torch.config.loading import about_loading, program_class
from memest.from_torch.config.padding import padding_of
from memest.from_torch.config.program import ConfigProgram
from memest.from_torch.config.reading import build_config, read_config_file
from memest.from_torch.config.rescaling import rescaled, with_few_layers
from memest.from_torch.config.shapes import at_batch, longest_sequence, named_inputs, target_length
from memest.from_torch.libraries.bitsandbytes.quantization import Scheme
from memest.from_torch.libraries.liger import check_liger
from memest.from_torch.libraries.requirements import quiet_libraries, require
from memest.from_torch.libraries.transformers.stored_quantization import StoredQuantization, stored_quantization
from memest.from_torch.module.example import Example
from memest.from_torch.module.front_end import ModuleFrontEnd, Trace, as_traced
from memest.from_torch.module.source import ModelSource
from memest.hardware.gpu import Gpu
from memest.notes import BATCH, TENSORS, Note, Setting, Text, deciding
from memest.options import Inputs, Options, Settings
from memest.timeline.front_end import Cost, Settled, Simulation, Workload
from memest.timeline.step import STEPS

_CACHED_WHOLE_TRACES = 6


def open_config(model: str | os.PathLike[str], inputs: Inputs, settings: Settings) -> tuple[ConfigFrontEnd, Options]:
    options = Options.of(inputs, **settings)
    if options.runtime != "torch":
        runtime = Setting("runtime", options.runtime)
        raise OptionError(Note("{} needs an ONNX file. Export the model first, or leave the option out.", runtime))
    if options.inputs:  # memest fills in the others, and the answer says so if it chose them all
        options = replace(options, given=options.given | {"inputs"})
    file = read_config_file(model)
    require("transformers", "Reading a model's config")
    with quiet_libraries():
        config = build_config(file, options.trust_remote_code)
        stored = stored_quantization(config)
        architecture = architecture_of(config, file, options.trust_remote_code)
        architecture, options = with_images(architecture, file, options)
    shapes, notes = named_inputs(architecture, options)
    options = replace(options, inputs=dict(shapes.items()))
    return ConfigFrontEnd(file.name, architecture, options, stored, notes), options


class ConfigFrontEnd(ModuleFrontEnd):
    kind = "config"

    def __init__(
        self,
        name: str,
        architecture: Architecture,
        given: Options,
        stored: StoredQuantization | None,
        notes: list[Note],
    ) -> None:
        tensors = {
            key: torch.empty(shape, dtype=torch.int64 if holds_integers(key) else architecture.dtype, device="meta")
            for key, shape in at_batch(given).items()
        }
        super().__init__(name, ModelSource(architecture.skeleton), Example.of(architecture.skeleton, tensors))
        self.capabilities = replace(self.capabilities, cost=Cost.HIGH, derives_inputs=True, suits_adapters=True)
        self._architecture, self._stored, self._notes = architecture, stored, notes
        self._given, self._longest_given = given, longest_sequence(architecture, given)
        self._whole_traces: deque[tuple[Options, Gpu, Trace]] = deque(maxlen=_CACHED_WHOLE_TRACES)

    def settle(self, options: Options) -> Settled:
        architecture = self._architecture
        assumptions: list[Text] = [*architecture.assumptions, *self._notes]
        warnings: list[Text] = []
        if options.generate and not architecture.skeleton.can_generate():
            facts = Setting("generate"), self.name, architecture.name
            raise OptionError(Note("{} needs a model that writes text, and {} is a {}.", *facts))
        if not options.precision:
            source = "the config's dtype" if architecture.config.dtype else "as the config states no dtype"
            precision, setting = self._own_precision(), Setting("precision")
            assumptions.append(
                deciding(Note("The weights are in {}, {}. {} changes that.", precision, source, setting), *TENSORS)
            )
        if self._stored and not options.quantize:
            options, setting = replace(options, quantize=self._stored.flag), Setting("quantize", self._stored.flag)
            assumptions.append(deciding(Note("The config's weights are quantized, as with {}.", setting), "weights"))
        if architecture.task is Task.TARGET_SEQUENCE and not options.generate and "labels" not in options.inputs:
            target = f"{self.example.batch(options)}x{target_length(architecture, at_batch(options))}"
            setting = Setting("inputs", f"labels:{target}")
            assumptions.append(
                deciding(Note("The decoder's target is taken to be {}. Set it with {}.", target, setting), *BATCH)
            )
        if (positions := stated_positions(architecture.config) or 0) and self._longest_given > positions:
            warnings.append(f"The model was made for {positions:,} positions; this job has {self._longest_given:,}.")
        settled = super().settle(options)
        if options.liger:
            with quiet_libraries():
                check_liger(architecture.skeleton, options.liger)
        warnings += about_loading(architecture, settled.options)
        return Settled(settled.options, (*assumptions, *settled.assumptions), (*warnings, *settled.warnings))

    def program(self, options: Options) -> ConfigProgram:
        stored = self._stored if self._stored and self._stored.flag == options.quantize else None
        options = replace(options, precision=options.precision or self._own_precision())
        scheme = Scheme.from_fields(stored.fields) if stored else None
        return program_class(self._architecture, options)(self._architecture, self.example, options, scheme)

    def workload(self, options: Options, gpu: Gpu) -> Workload:
        workload, images = super().workload(options, gpu), self._architecture.images
        return images.added_to(workload, self.program(options).dtype or torch.float32) if images else workload

    def simulate(self, options: Options, gpu: Gpu) -> Simulation:
        simulation = super().simulate(options, gpu)
        if self.program(options).has_equal_steps:
            timeline = simulation.timeline
            timeline.steps = timeline.steps * STEPS
            timeline.kinds = [*timeline.kinds, *["training" if options.mode == "train" else "inference"] * (STEPS - 1)]
        if self._stored and self._stored.warning and self._stored.flag == options.quantize:
            simulation.doubts.append(self._stored.warning)
        simulation.doubts += self._architecture.doubts
        simulation.padding = padding_of(self._architecture, options)
        return simulation

    def trace(self, options: Options, gpu: Gpu) -> Trace:
        self._check_positions(options)
        with quiet_libraries():
            return super().trace(options, gpu)

    def _run(self, options: Options, gpu: Gpu) -> Trace:
        if trace := self._deepened(options, gpu):
            return trace
        for earlier, card, whole in reversed(self._whole_traces):
            if card == gpu and _differ_only_in_size(earlier, options) and (shallow := self._shallow):
                with suppress(MemestError):  # the whole model then says what is wrong, if anything is
                    old, new = shallow.trace(earlier, gpu), shallow.trace(options, gpu)
                    if recording := rescaled(whole.recording, old.recording, new.recording):
                        return new._replace(recording=recording)
        self._whole_traces.append((options, gpu, trace := super()._run(options, gpu)))
        return trace

    def _deepened(self, options: Options, gpu: Gpu) -> Trace | None:
        # Images may reach only some of the layers.
        is_text = all(map(holds_integers, at_batch(options))) and not self._architecture.images
        if not (is_text and _treats_layers_alike(options) and self._copies):
            return None
        pattern, copies = self._copies
        with suppress(MemestError):  # the whole model then says what is wrong
            shallow, deeper = (each.trace(options, gpu) for each in copies)
            recording = deepened(shallow.recording, deeper.recording, pattern.stack, pattern.groups)
            if recording and shallow.outputs == deeper.outputs:
                return deeper._replace(recording=recording)
        return None

    @cached_property
    def _copies(self) -> tuple[LayerPattern, list[ConfigFrontEnd]] | None:
        """Two shallow ones, if the layers repeat. Code from the Hub may tell them apart in ways that don't show."""
        skeleton = self._architecture.skeleton
        if not type(skeleton).__module__.startswith("transformers.") or not (pattern := pattern_of(skeleton)):
            return None
        copies = []
        for depth in pattern.depths:
            try:
                shallow = replace(self._architecture, config=with_depth(self._architecture.config, depth))
                with torch.device("meta"):
                    shallow = replace(shallow, skeleton=shallow.build(shallow.dtype, use_cache=False))
            except Exception:  # each model checks its number of layers in its own way
                return None
            if not starts_alike(shallow.skeleton, skeleton, pattern.stack):
                return None
            copies.append(ConfigFrontEnd(self.name, shallow, self._given, self._stored, []))
        return pattern, copies

    @cached_property
    def _shallow(self) -> ConfigFrontEnd | None:
        architecture = self._architecture
        if architecture.main_input != "input_ids" or not (config := with_few_layers(architecture.config)):
            return None
        shallow = ConfigFrontEnd(self.name, replace(architecture, config=config), self._given, self._stored, [])
        shallow._copies = None  # its skeleton is still the deep one
        return shallow

    def _check_positions(self, options: Options) -> None:
        """Rotary positions go on for ever, so a length that the user gave is taken. A search stops at the model's."""
        architecture = self._architecture
        length, stated = longest_sequence(architecture, options), stated_positions(architecture.config)
        most = architecture.position_table or (stated and max(stated, self._longest_given))
        if most and length > most:
            new = " with the new tokens" if options.generate else ""
            facts = self.name, most, length, new, Setting("inputs")
            raise ShapeError(Note("{} has {:,} positions, and this job needs {:,}{}. Give a shorter {}.", *facts))


def _differ_only_in_size(earlier: Options, options: Options) -> bool:
    resized = replace(earlier, batch=options.batch, inputs=options.inputs)
    return _treats_layers_alike(options) and as_traced(resized) == as_traced(options)


def _treats_layers_alike(options: Options) -> bool:
    """The buckets of DDP and ZeRO span layers, and patterns may name a few.

    The compiler lets a layer reuse the buffers of any other, and a deeper model merges more of its skipped tokens.
    """
    has_buckets = options.parallel not in (None, "fsdp")
    paths = [each for each in options.lora_targets if not each.isidentifier() and each != "all-linear"]
    names_layers = paths or options.freeze or set(options.checkpoint) - {"auto"}
    return not (options.compile or options.generate or has_buckets or names_layers)
