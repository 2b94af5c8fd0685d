"""Made-up timelines, and a front end that serves them."""

from random import Random

from memest.timeline.events import EMPTY_CACHE, Buffer, Timeline
from tests.models import MIB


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
