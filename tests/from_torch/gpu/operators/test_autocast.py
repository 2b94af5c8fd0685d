"""Autocast on the pretend GPU, against PyTorch's own on fake CUDA tensors, which needs no driver."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from memest.from_torch.gpu.operators import install
from memest.from_torch.gpu.operators.autocast import Autocast
from memest.from_torch.gpu.spare_key import find_operator
from memest.from_torch.session import tracing
from memest.hardware.select import select_gpu
from memest.options import Options

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
WITH_A_POLICY = sorted(
    name.removeprefix("aten::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")
)
FILLERS = {"int": 1, "SymInt": 1, "float": 1.0, "number": 2, "bool": False, "str": "fro", "List[int]": [1]}


def pretending():
    return tracing(select_gpu("h100"), Options(torch_version=VERSION))


class Reached(Exception):
    """Carries the dtypes with which an operator leaves autocast."""


def dtypes_in(args, kwargs):
    leaves = tree_leaves((args, kwargs))
    return [getattr(each, "dtype", each) for each in leaves if isinstance(each, torch.Tensor | torch.dtype)]


def stop(*args, **kwargs):
    raise Reached(dtypes_in(args, kwargs))


def arguments_of(operator, dtypes):
    """The operator never runs, so any values of the right types do."""
    kinds = iter(dtypes * 9)

    def value(kind):
        if "Tensor" not in kind:
            return FILLERS.get(kind)
        tensor = torch.empty(
            2, 2, dtype=torch.int64 if kind == "List[Optional[Tensor]]" else next(kinds), device="cuda"
        )
        return [tensor] if kind.startswith("List") else tensor

    required = (each for each in operator._schema.arguments if not each.has_default_value() and not each.kwarg_only)
    return [value(str(each.type)) for each in required]


def outcome(operator, dtypes, low):
    arguments = arguments_of(operator, dtypes)
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", low)
    try:
        operator(*arguments)
    except Reached as reached:
        return reached.args[0]
    except RuntimeError:
        return "refused"
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", torch.float16)


def test_the_same_operators_have_a_policy():
    ours = {name for name in Autocast(VERSION).policies if find_operator(name)}
    assert ours | {"_cudnn_rnn"} >= {
        name for name in WITH_A_POLICY if "dimname" not in name.lower() and "names" not in name
    }
    assert ours <= set(WITH_A_POLICY)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="only a CUDA build can make fake CUDA tensors")
def test_every_policy_casts_as_pytorchs_does(monkeypatch):
    monkeypatch.setattr(install, "CHOICES", {})
    half, brain, full = torch.float16, torch.bfloat16, torch.float32
    mixes = [([full], half), ([half], half), ([brain, full], brain), ([torch.float64, torch.int64], brain)]
    names = [name for name in Autocast(VERSION).policies if find_operator(name)]
    stopped = [*names, "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype"]
    calls = [(name, *mix) for name in names for mix in mixes]

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in stopped:  # the key below autocast's; a kernel there ends the call
            library.impl(find_operator(name), stop, "Tracer")
        with torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse("Tracer")):
            with FakeTensorMode():
                expected = [outcome(find_operator(name), *mix) for name, *mix in calls]
            with pretending():
                traced = [outcome(find_operator(name), *mix) for name, *mix in calls]
    wrong = [(call, ours, theirs) for call, ours, theirs in zip(calls, traced, expected) if ours != theirs]
    assert not wrong, wrong
    assert expected[calls.index(("mm", [full], half))] == [half, half]


@pytest.mark.parametrize(("mode", "casts"), [(torch.enable_grad, 1), (torch.no_grad, 1), (torch.inference_mode, 2)])
def test_a_weight_is_cast_once_in_a_block_except_in_inference_mode(mode, casts):
    with pretending() as recorder:
        weight = torch.empty(96, 32, device="cuda", requires_grad=True)
        x = torch.empty(8, 32, device="cuda", dtype=torch.float16)
        with mode(), torch.autocast("cuda"):
            for _ in range(2):
                torch.nn.functional.linear(x, weight)
        copies = [allocates for allocates, buffer, _, _ in recorder.events if buffer.size == 96 * 32 * 2]
    assert copies == [True, False] * casts
