"""Each private interface of PyTorch that the tracer relies on. A failure here names what a new release has changed."""

import threading
import weakref

import torch
from torch import nn

from memest.from_torch.gpu import private

aten = torch.ops.aten


def test_python_starts_each_thread_through_the_method_that_is_patched():
    assert callable(threading.Thread._bootstrap_inner)


class Watcher(private.DriverlessMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        device = (kwargs or {}).get("device")
        self.seen.append((func, device and device.type, private.in_backward() and private.called_by_autograd()))
        return func(*args, **{**kwargs, "device": "meta"} if device else kwargs or {})


def test_cuda_factories_reach_a_mode_in_the_fake_slot_without_starting_cuda():
    started, watcher = torch.cuda.is_initialized(), Watcher()
    with watcher.installed():
        assert watcher.is_installed()
        torch.empty(2, device="cuda"), torch.tensor([1], device="cuda")
    assert [func for func, device, _ in watcher.seen if device == "cuda"] == [
        aten.empty.memory_format,
        aten._to_copy.default,
    ]
    assert torch.cuda.is_initialized() == started and not watcher.is_installed()


def test_autograd_adds_gradients_out_of_place_under_a_mode():
    x, watcher = torch.ones(2, requires_grad=True), Watcher()
    loss = (x * 2).sum() + (x * 3).sum()
    with watcher.installed():
        loss.backward()
    assert (aten.add.Tensor, None, True) in watcher.seen


def test_backward_tells_its_node_by_sequence_number():
    x, heard = torch.ones(1, device="meta", requires_grad=True), []
    number = private.next_sequence_number()
    y = x * 2
    y.grad_fn.register_prehook(
        lambda _: heard.append((private.sequence_number(private.current_node()), threading.current_thread()))
    )
    y.backward()
    assert heard == [(number, threading.current_thread())] and not private.in_backward()


def test_a_storage_keeps_its_key_and_its_python_object_while_a_tensor_uses_it():
    x = torch.empty(4, device="meta")
    view, storage = x[1:], weakref.ref(x.untyped_storage())
    del x
    assert private.key_of_storage(storage()) == private.storage_key(view)
    del view
    assert storage() is None


def test_swapping_contents_keeps_a_parameter():
    parameter = nn.Parameter(torch.ones(2))
    private.swap_contents(parameter, private.as_leaf(torch.empty(3, device="meta"), True))
    assert type(parameter) is nn.Parameter and parameter.is_meta and parameter.is_leaf and parameter.requires_grad


def test_operators_describe_themselves():
    assert private.written_arguments(aten.add_.Tensor) == ((0, "self"),)
    assert private.return_types(aten.topk.default) == ["Tensor", "Tensor"]
    assert private.has_kernel(aten.linear.default, "CompositeImplicitAutograd")
    assert private.run_composite(aten.linear.default, (torch.ones(2), torch.ones(3, 2)), {}).tolist() == [2, 2, 2]


def test_devices_are_parsed_and_remembered():
    assert private.parse_to("cuda:0", torch.half)[:2] == (torch.device("cuda:0"), torch.half)
    assert torch.zeros in private.device_constructors() and private.default_device() is None
    torch.set_default_device("meta")
    try:
        assert private.default_device() == torch.device("meta")
    finally:
        torch.set_default_device(None)
    assert private.map_location() is None


def test_torch_function_can_be_turned_off():
    with torch.device("meta"), private.without_torch_function():
        assert torch.ones(1).is_cpu


def test_dispatch_modes_can_be_turned_off():
    watcher = Watcher()
    with watcher.installed(), private.without_dispatch_modes():
        torch.ones(1)
    assert not watcher.seen
