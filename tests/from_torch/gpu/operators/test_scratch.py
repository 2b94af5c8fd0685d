"""Scratch memory that depends on the card, the release or a global switch, and what is said of an unchecked kernel."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from memest.from_torch.gpu.operators import checked
from tests.from_torch.gpu.operators.test_choices import attention_kernel, on, operand

MIB = 2**20


def peak_of(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def largest_workspace(recorder):
    return max(buffer.size for _, buffer, _, _ in recorder.events if buffer.kind == "workspace")


@pytest.mark.parametrize(("card", "unfolds"), [("t4", True), ("a100", False)])
def test_bf16_convolutions_unfold_a_sample_before_ampere(card, unfolds):
    columns = 32 * 27 * 64**3 * 2  # channels x kernel x output x bytes
    with on(card) as recorder:
        functional.conv3d(*(operand(*shape, dtype=torch.bfloat16) for shape in ((2, 32, 66, 66, 66), (8, 32, 3, 3, 3))))
        assert (largest_workspace(recorder) == columns) == unfolds


@pytest.mark.parametrize(("version", "kernel"), [((2, 13), "math"), ((2, 14), "flash")])
def test_one_key_head_is_broadcast_by_the_fused_kernels_of_new_releases(version, kernel):
    with on("rtx4090", version) as recorder:
        key = operand(1, 1, 256, 64)
        functional.scaled_dot_product_attention(operand(1, 8, 256, 64), key, key).sum().backward()
        assert attention_kernel(recorder) == kernel
        assert key.grad.shape == key.shape


def test_a_cached_plan_follows_the_deterministic_switch():
    with on():
        x, rows, source = torch.zeros(8, 256).cuda(), torch.zeros(4096).long().cuda(), torch.zeros(4096, 256).cuda()
        peaks = []
        for is_on in (False, True, False):
            torch.use_deterministic_algorithms(is_on)
            peaks.append(peak_of(lambda: x.index_add_(0, rows, source)))
        assert peaks[0] == peaks[2] == 0
        assert peaks[1] > source.nbytes  # it is multiplied by alpha in a copy


def test_a_cached_plan_follows_the_cudnn_switch():
    with on() as recorder:
        x, weight = operand(1, 16, 514, 514), operand(16, 16, 3, 3)
        functional.conv2d(x, weight)
        torch.backends.cudnn.enabled = False
        functional.conv2d(x, weight)
        assert largest_workspace(recorder) == 16 * 9 * 512 * 512 * 2


def test_the_gradient_of_l1_distances_has_a_value_for_each_pair_and_column():
    with on():
        x = operand(1024, 128, dtype=torch.float32)
        assert peak_of(lambda: torch.cdist(x, x, p=1).sum().backward()) > 1024 * 1024 * 128 * 4


def test_a_call_with_out_has_the_same_scratch():
    with on():
        x = torch.empty(2**22, device="cuda")
        values, indices = x.sort()
        scratch = peak_of(x.sort) - values.nbytes - indices.nbytes
        assert peak_of(lambda: torch.sort(x, out=(values, indices))) == scratch > indices.nbytes


def test_unique_keeps_room_for_every_element():
    with on():
        x = torch.zeros(2**20, dtype=torch.int64, device="cuda")
        before, distinct = torch.cuda.memory_allocated(), x.unique()
        assert len(distinct) == 1
        assert torch.cuda.memory_allocated() - before == pytest.approx(x.nbytes, abs=1024)


@pytest.mark.parametrize(
    "compute",
    [lambda x: x / 1.0, lambda x: x + x, lambda x: x.sigmoid(), lambda x: x * x[:, :, :1], lambda x: x > 0],
)
def test_elementwise_results_of_one_image_have_the_strides_of_real_kernels(compute):
    """A VAE's attention leaves such strides, and they decide whether the layers after it run channels-last."""

    def strides(device):
        return compute(torch.zeros(1, 6 * 5, 16, device=device).transpose(1, 2).reshape(1, 16, 6, 5)).stride()

    expected = strides("cpu")
    with on():
        assert strides("cuda") == expected


def test_only_a_large_call_of_an_unchecked_operator_is_a_doubt():
    assert not checked.is_checked("view_as_real_copy")
    for steps, doubts in ((16, 0), (2**16, 1)):
        with on() as recorder:
            for _ in range(2):
                torch.ops.aten.view_as_real_copy(torch.empty(steps, 64, dtype=torch.complex64, device="cuda"))
            found = recorder.finish().doubts
        assert len(found) == doubts
    assert "view_as_real_copy at test_scratch.py:" in found[0]


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}, {"capturable": True}])
def test_ordinary_training_on_large_tensors_raises_no_doubt(options):
    with on() as recorder:
        model = nn.Sequential(
            nn.Embedding(8192, 1024),
            nn.TransformerEncoderLayer(1024, 8, 4096, batch_first=True),
            nn.RMSNorm(1024),
            nn.Linear(1024, 8192),
        ).cuda()
        optimizer, scaler = torch.optim.AdamW(model.parameters(), **options), torch.amp.GradScaler()
        tokens = torch.zeros(8, 1024, dtype=torch.int64, device="cuda")
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten(), label_smoothing=0.1)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        assert recorder.finish().doubts == []


def test_a_sum_inside_a_derivative_is_not_taken_to_be_in_place():
    """The gradients of the variance and of the mean are both alive when their sum is made."""
    with on():
        x = operand(1024, 1024, dtype=torch.float32)
        variance, mean = torch.var_mean(x)
        assert peak_of((variance + mean).backward) >= 3 * x.nbytes


def test_a_lazy_module_can_be_moved_and_cast_before_its_first_call():
    with on():
        layer = nn.LazyLinear(4).cuda().half()
        assert layer(operand(2, 3)).shape == (2, 4)


def test_a_transform_copies_an_expanded_input():
    with on():
        x = torch.empty(1024, dtype=torch.complex64, device="cuda").expand(512, 1024)
        assert peak_of(lambda: torch.fft.fft(x)) == 2 * x.nbytes  # cuFFT takes no stride of 0


@pytest.mark.parametrize("fill", [torch.Tensor.masked_fill, torch.Tensor.masked_fill_])
def test_the_gradient_of_a_fill_value_indexes_the_true_places(fill):
    with on():
        x, value, mask = operand(1024, 1024), operand(), torch.ones(1024, 1024, dtype=torch.bool, device="cuda")
        loss = fill(x * 2, mask, value).sum()
        assert peak_of(loss.backward) == pytest.approx((2 + 2 * 8 + 2) * x.numel(), rel=0.01)  # dx, places, selection
        assert (x.grad.shape, value.grad.shape) == (x.shape, ())


@pytest.mark.parametrize("version", [(2, 11), (2, 14)])
@pytest.mark.parametrize(
    "compute",
    [
        lambda x: torch.combinations(x[0], 3),
        lambda x: torch.combinations(x[0], with_replacement=True),
        lambda x: x.quantile(0.3, 0, keepdim=True),
        lambda x: x.nanquantile(x.new_tensor([0.3, 0.6]), interpolation="lower"),
    ],
)
def test_an_earlier_formula_keeps_the_values(compute, version):
    x = torch.arange(20.0).view(4, 5)
    with on(version=version):
        found = compute(x.cuda()).cpu()
    assert torch.equal(found, compute(x))
