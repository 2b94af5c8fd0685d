"""What a result says about the things that memest chose, and in which order."""

import json
import pickle

import pytest

import memest
from memest.hardware.select import select_gpu
from memest.notes import Note, Setting, deciding, worded
from memest.options import Options
from memest.planning.estimate import estimate_of
from memest.planning.job import Job
from memest.report import headline, render
from memest.result import LayerMemory
from memest.running.secrets import masked
from memest.timeline.events import Buffer, Timeline
from memest.timeline.front_end import Simulation
from memest.units import format_size
from tests.models import GIB, MIB, example
from tests.planning.timelines import MadeUp


def first_line(result):
    return headline(result, width=500).splitlines()[0]


def ranked(weights, dropout, loss):
    """At the peak, these MiB are alive. Another 900 MiB of the Dropout's were freed before it."""
    freed = Buffer(900 * MIB, "activations")
    step = [(True, freed, 0, "forward"), (False, freed, 0, "forward")]
    step += [(True, Buffer(dropout * MIB, "activations"), 0, "forward")]
    step += [(True, Buffer(loss * MIB, "activations"), -1, "loss"), (True, Buffer(GIB, "gradients"), -1, "optimizer")]
    timeline = Timeline([(True, Buffer(weights * MIB, "weights"), -1, "setup")], [step])
    assumptions = [
        "nothing",
        deciding("size", size=50 * MIB),
        deciding(Note("weights"), "weights"),
        deciding("dropout", layer_types=("Dropout",)),
        deciding("loss", "loss"),
    ]
    front_end = MadeUp(0, "module")
    front_end.edit = lambda *_: Simulation(timeline, [LayerMemory("drop", "Dropout", ())], 0, [*assumptions])
    return estimate_of(Job(front_end, Options(mode="train", batch=1), select_gpu("h100")), judged=False).assumptions


def test_assumptions_are_ranked_by_the_bytes_that_they_decide():
    assert ranked(weights=400, dropout=200, loss=20) == ("weights", "dropout", "size", "loss", "nothing")
    assert ranked(weights=20, dropout=100, loss=400) == ("loss", "dropout", "size", "weights", "nothing")


def test_the_order_follows_the_job():
    def place(result, words):
        return next(index for index, each in enumerate(result.assumptions) if words in each)

    small, large = (memest.estimate(example("unet_eval"), batch=batch, gpu="t4") for batch in (1, 64))
    assert place(small, "CUDA context") < place(small, "BatchNorm")
    assert place(large, "BatchNorm") < place(large, "CUDA context")
    assert all(type(each) is str for each in json.loads(render(large, "json"))["assumptions"])


def test_an_assumption_keeps_what_it_decides_on_its_way_from_the_users_process():
    note = masked(pickle.loads(pickle.dumps(deciding(Note("{} {}", "hunter22", Setting("gpu")), size=5))), ["hunter22"])
    assert (note.size, worded(note, keywords=True)) == (5, "*** gpu=")
    assert masked(pickle.loads(pickle.dumps(deciding("{plain}", "weights"))), []).parts == ("weights",)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr("memest.hardware.select.read_gpus", lambda: ((), ()))


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ({}, "of GPU memory, with AdamW, on an H100 80GB."),
        ({"optimizer": "adamw"}, "of GPU memory, on an H100 80GB."),
        ({"mode": "infer"}, "of GPU memory, on an H100 80GB."),
        ({"gpu": "t4"}, "to spare. That assumes training with AdamW."),
        ({"gpu": "t4", "mode": "train"}, "to spare. That assumes AdamW."),
        ({"gpu": "t4", "optimizer": "sgd"}, "to spare."),
        ({"memory": "8GiB"}, "to spare. That assumes training with AdamW and an H100 80GB."),
    ],
)
def test_the_first_line_names_only_what_memest_chose(no_gpu, settings, ending):
    assert first_line(memest.estimate(example("unet"), batch=2, **settings)).endswith(ending)


def test_it_names_the_input_that_memest_gives_a_model_by_name(save_config):
    folder = save_config(max_position_embeddings=64)
    chosen, given = (memest.estimate(folder, inputs, gpu="t4", mode="infer") for inputs in (None, "1x64"))
    assert first_line(chosen).endswith("That assumes batch 1 and an input size of 64.")
    assert given.assumed == ()


def test_fit_and_compare_name_it_too():
    assert first_line(memest.fit(example("unet"), gpu="t4")).endswith("That assumes training with AdamW.")
    assert first_line(memest.compare(example("unet"), gpus="t4")).endswith("training with AdamW and batch 1.")


@pytest.mark.parametrize(
    "settings", [{}, {"precision": "amp-bf16", "ema": True, "checkpoint": "auto"}, {"runtime": "keep-all"}]
)
def test_a_file_gets_the_figures_of_inference_beside_those_of_training(settings):
    training, inference = (memest.estimate(example("unet"), batch=4, mode=x, **settings) for x in (None, "infer"))
    assert (training.inference.allocated, training.inference.process) == (
        inference.peak.allocated,
        inference.peak.process,
    )
    said = f"For inference (--mode infer), the peak is {format_size(inference.peak.allocated)} allocated"
    assert said in headline(training, width=500) and inference.inference is None


def fitting_with(spare, gpu="rtx4060", **settings):
    """A job that leaves about this much of the card."""
    card, front_end = select_gpu(gpu), MadeUp(0, "module")
    weights = Buffer(int((card.free - spare - 100 * MIB) * 0.97), "weights")
    step = [(True, Buffer(MIB, "activations"), -1, "forward")]
    front_end.edit = lambda *_: Simulation(Timeline([(True, weights, -1, "setup")], [step]), (), 100 * MIB)
    result = estimate_of(Job(front_end, Options(mode="train", batch=1, **settings), card), judged=True)
    assert result.verdict.fits
    return result


@pytest.mark.parametrize(
    ("spare", "settings", "is_said"),
    [
        (900, {}, True),
        (900, {"margin": 0.0}, False),  # its 3% are then to spare too
        (500, {"margin": 0.0}, True),
        (1100, {}, False),
        (900, {"gpu": "t4"}, False),
        (900, {"memory": select_gpu("rtx4060").free}, False),
        (1500, {"margin": 0.15}, False),
        (1500, {"context": 1300 * MIB}, False),
    ],
)
def test_a_desktop_card_with_little_to_spare_is_said_to_have_no_display(spare, settings, is_said):
    assert ("No display is assumed" in headline(fitting_with(spare * MIB, **settings))) == is_said
