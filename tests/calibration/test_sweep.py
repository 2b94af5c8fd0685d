from random import Random

import pytest
import torch

from calibration.probes import PROBES
from calibration.records import shape_of, temporaries
from calibration.shapes import random_shape


def test_drawn_shapes_are_convolutions_that_torch_accepts():
    rng = Random(0)
    for _ in range(100):
        shape = random_shape(rng, 2**30)[1]
        x, w, y = (torch.empty(dims, device="meta") for dims in shape.tensors)
        geometry = shape.stride, shape.padding, shape.dilation, False, [0] * len(shape.input), shape.groups
        assert torch.convolution(x, w, None, *geometry).shape == y.shape


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_asking_cudnn_gives_what_a_real_call_requests():
    rng = Random(0)
    records = [PROBES["convolution"](rng) for _ in range(10)]
    torch.cuda.memory._record_memory_history(None)
    for record in (r for r in records if r["backend"] == "Cudnn"):
        assert sum(temporaries(record["events"]["forward"])) == record["forward"][0], shape_of(record)
