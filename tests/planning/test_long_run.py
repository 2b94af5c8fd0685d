"""The need of jobs that fragment, against what calibration.long_runs recorded on an H200."""

import json
import lzma

import pytest

from calibration.jobs import STEADY, VARYING
from calibration.margin import read_cases
from calibration.records import RECORDED_ON_H200
from memest.options import Options
from memest.planning.job import Job
from memest.planning.verdict import needed
from memest.timeline.events import Buffer, Origin, Timeline, demand
from memest.timeline.front_end import Capabilities, Simulation, Workload
from memest.timeline.varying_steps import variations, with_more_steps
from tests.models import MIB

with lzma.open(RECORDED_ON_H200 / "long_runs.jsonl.xz", "rt") as lines:
    RUNS = {run["job"]: run for run in map(json.loads, lines) if "requests" in run}
ON_THE_POOL = read_cases(RECORDED_ON_H200 / "long_runs_malloc_async.jsonl")


class Script:
    capabilities = Capabilities(honours=frozenset(), is_traced=True, runs_own_loop=True)

    def __init__(self, timeline, ran_every_step):
        self.simulation = Simulation(timeline, (), 0, ran_every_step=ran_every_step)

    def settle(self, options):
        return options, (), ()

    def workload(self, options, gpu):
        return Workload(1, (), (), "train" if "training" in self.simulation.timeline.kinds else "infer", "", "")

    def simulate(self, options, gpu):
        return self.simulation


def need_of(timeline, ran_every_step=False):
    return needed(Job.of(Script(timeline, ran_every_step), Options(gpu="h100"))).total


def first_steps(run, count):
    buffers, parts = [], []
    for requests in run["requests"][: count + 1]:
        parts.append([])
        for request in requests:
            if request > 0:
                buffers.append(Buffer(request, "activations" if parts[1:] else "weights"))
            parts[-1].append((request > 0, buffers[-1 if request > 0 else -request - 1], -1, ""))
    return Timeline(parts[0], parts[1:], ["training" if (STEADY | VARYING)[run["job"]].trains else "inference"] * count)


def highest_failing_cap(run):
    return max((cap for cap, _, ran_out in run["attempts"] if ran_out), default=run["allocated"])


def steps(*sizes, inputs=None):
    def step(size, of_inputs):
        made = [Buffer(of_inputs, "inputs"), *(Buffer(size * MIB * part, "activations") for part in (1, 2, 4))]
        return [(allocates, buffer, -1, "") for allocates in (True, False) for buffer in made]

    return Timeline([], list(map(step, sizes, inputs or sizes)), ["training"] * len(sizes))


@pytest.mark.parametrize("job", sorted(RUNS.keys() & STEADY.keys()))
def test_a_steady_jobs_need_is_just_above_the_cap_that_failed(job):
    """The caps were 4% of the peak apart, the margin is up to 5%, and the varied replays add a little."""
    assert 1 < need_of(first_steps(RUNS[job], 5)) / highest_failing_cap(RUNS[job]) < 1.12


@pytest.mark.parametrize("job", ["bert", "llama", "lstm", "bert_inference"])
def test_the_steps_up_to_the_largest_batch_give_a_need_for_the_whole_run(job):
    run = RUNS[job]
    timeline = first_steps(run, max(run["elements"].index(max(run["elements"])) + 1, 4))
    assert 1 < need_of(timeline) / highest_failing_cap(run) < 1.25


@pytest.mark.parametrize("run", [run for run in ON_THE_POOL if run["job"] in RUNS], ids=lambda run: run["job"])
def test_the_need_covers_what_the_drivers_pool_took(run, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync")
    least = min((cap for cap, _, ran_out in run.get("attempts", ()) if not ran_out), default=run["reserved"])
    assert need_of(first_steps(RUNS[run["job"]], min(run["done"], RUNS[run["job"]]["done"])), True) > least


def test_a_run_that_was_traced_whole_needs_no_allowance():
    timeline = first_steps(RUNS["llama"], 5)
    assert need_of(timeline, ran_every_step=True) < need_of(timeline)


def test_a_shorter_last_batch_is_no_variation():
    assert not variations(steps(50, 50, 50, 21, 50, 21)) and variations(steps(50, 41, 50, 21))


def test_the_added_steps_run_beside_the_model_and_hand_their_gradients_on():
    """The largest step is the last, and frees everything as a function does when it returns."""
    timeline, weights = steps(80, 70, 90, 100), Buffer(500 * MIB, "weights")
    gradients = [Buffer(300 * MIB, "gradients") for _ in timeline.steps]
    timeline.setup.append((True, weights, -1, ""))
    for step, old, new in zip(timeline.steps, [Buffer(0, ""), *gradients], gradients):
        step[4:4] = [(False, old, -1, ""), (True, new, -1, "")]
    timeline.steps[-1] += [(False, weights, -1, ""), (False, gradients[-1], -1, "")]
    longer = demand(with_more_steps(timeline, *variations(timeline), [0.5, 2, 1]))
    assert (longer.full // MIB, longer.resident) == (500 + 300 + 2 * 700, 0)


def test_small_steps_that_vary_in_another_loop_add_little_to_large_ones_that_do_not():
    def step(size, line):
        made = [Buffer(512, "inputs", origin=Origin(line)), *(Buffer(size * MIB * x, "activations") for x in (1, 2, 4))]
        return [(allocates, buffer, -1, "") for allocates in (True, False) for buffer in made]

    large, small = [step(1000, "a.py:1") for _ in range(3)], [step(size, "a.py:9") for size in (8, 12, 9, 11)]
    both = Timeline([], large + small, ["validation"] * 7)
    assert need_of(both) == pytest.approx(need_of(both, ran_every_step=True), rel=0.002)


def test_a_model_that_resizes_its_inputs_may_meet_larger_ones():
    (follows,), (resizes,) = (variations(steps(90, 100, 80, 95, inputs=x)) for x in ((90, 100, 80, 95), (9, 7, 10, 9)))
    assert (follows.top, resizes.top) == (1, pytest.approx(1 + 0.6 * 0.2))


@pytest.mark.parametrize("copies", [0, 1])
def test_a_tensor_that_is_made_once_costs_no_margin(copies):
    """The set-up may make it from a copy, which it frees."""
    index, copy, scores = (Buffer(size * MIB, "activations") for size in (8000, 8000 * copies, 100))
    setup = [(True, copy, -1, ""), (True, index, -1, ""), (False, copy, -1, "")]
    timeline = Timeline(setup, [[(True, scores, -1, ""), (False, scores, -1, "")]] * 3, ["inference"] * 3)
    assert need_of(timeline) < (8210, 16300)[copies] * MIB
