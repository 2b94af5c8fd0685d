"""Made-up timelines, and a front end that serves them."""

from random import Random

from memest.front_ends import open_model
from memest.planning.job import Job
from memest.timeline.events import EMPTY_CACHE, Buffer, Timeline
from memest.timeline.front_end import Capabilities, Cost, Simulation, Workload
from memest.timeline.torch_allocator import torch_allocator
from tests.models import MIB


def opened(model, inputs, settings):
    return Job.of(*open_model(model, inputs, settings))


def random_timeline(seed, batch=1):
    """Weights, then steps of activations and workspaces with random sizes and lifetimes, on two streams."""
    random = Random(seed)
    setup = [(True, Buffer(random.randint(2, 40) * MIB, "weights"), -1, "setup") for _ in range(5)]
    step, live = [], []
    for _ in range(60):
        size = random.choice((3, 6, 12, 25, 50)) * MIB * batch // 2 + 512
        buffer = Buffer(size, "activations", stream=int(random.random() < 0.1))
        step.append((True, buffer, -1, "forward"))
        live.append(buffer)
        if random.random() < 0.3:
            workspace = Buffer(2 * size + MIB, "workspace", optional=True)
            step += [(True, workspace, -1, "forward"), (False, workspace, -1, "forward")]
        if random.random() < 0.02:
            step.append((False, Buffer(0, EMPTY_CACHE), -1, "forward"))
        while live and random.random() < 0.45:
            step.append((False, live.pop(random.randrange(len(live))), -1, "forward"))
    step += [(False, buffer, -1, "backward") for buffer in live]
    return Timeline(setup, [step] * 3)


CAPABILITIES = {
    "onnx": {},
    "module": {"cost": Cost.MEDIUM, "is_traced": True},
    "script": {"cost": Cost.HIGH, "is_traced": True, "runs_own_loop": True},
}


class MadeUp:
    """A front end of any kind. `samples` is the size of its data set, and `edit` changes what a run gives."""

    name, kind = "made_up.py", "a label that planning never reads"
    make_allocator = staticmethod(torch_allocator)

    def __init__(self, seed, kind):
        self.seed, self.batches_run = seed, set()
        self.capabilities = Capabilities(honours=frozenset({"batch"}), **CAPABILITIES[kind])
        self.samples, self.edit = 1 << 40, lambda simulation, batch: simulation

    def workload(self, options, gpu):
        return Workload(options.batch, (), (), options.mode, "fp32", "none")

    def simulate(self, options, gpu):
        self.batches_run.add(options.batch)
        timeline = random_timeline(self.seed, min(options.batch, self.samples))
        return self.edit(Simulation(timeline, (), 100 * MIB), options.batch)
