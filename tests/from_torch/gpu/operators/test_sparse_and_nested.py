"""Sparse and nested tensors have the sizes and the indices that they have on the CPU. test_op_db.py has their peaks."""

import pytest
import torch
from torch import nn

from tests.from_torch.gpu.operators.test_choices import on

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested")
EDGES = torch.tensor([[3, 0, 3, 1, 2, 3], [1, 2, 1, 1, 0, 3]])


def described(x):
    x = x.detach()
    if x.layout == torch.strided:
        return x.shape, x.tolist()
    coo = x.to_sparse_coo().coalesce()
    return x.layout, x.shape, x._nnz(), coo.indices().tolist()


@pytest.mark.parametrize(
    "compute",
    [
        lambda a: a.coalesce(),
        lambda a: a.t(),
        lambda a: a.to_sparse_csr(),
        lambda a: a.to_sparse_csr().to_sparse_csc(),
        lambda a: a.to_sparse_csc().t(),
        lambda a: (a * 2).coalesce().sqrt(),
        lambda a: (a + a.t()).coalesce(),
        lambda a: torch.sparse.mm(a, a).coalesce(),
        lambda a: torch.sparse.sum(a, 1),
        lambda a: a.T.unsqueeze(0),
        lambda a: torch.cat([a, a.index_select(0, torch.tensor([3, 0], device=a.device))]),
        lambda a: a[3],
        lambda a: a.to_dense(),
        lambda a: a.to_dense().to_sparse(),
        lambda a: a.coalesce().half().cpu(),
    ],
)
@pytest.mark.parametrize("make_on", ["cpu", "cuda"])
def test_a_sparse_result_is_that_of_the_cpu(compute, make_on):
    expected = described(compute(torch.sparse_coo_tensor(EDGES, torch.ones(6), (4, 4))))
    with on() as recorder:
        matrix = torch.sparse_coo_tensor(EDGES, torch.ones(6), (4, 4), device=make_on).cuda()
        assert matrix.is_cuda and "cuda:0" in repr(matrix)
        assert described(compute(matrix)) == expected
        assert recorder.finish().doubts == []


def test_a_graph_that_is_moved_to_the_gpu_is_counted():
    rows, columns = torch.arange(0, 2**16 + 1, 64), torch.arange(2**16) % 1024
    with on():
        matrix = torch.sparse_csr_tensor(rows, columns, torch.ones(2**16), (1024, 1024)).cuda()
        assert torch.cuda.memory_allocated() == pytest.approx(rows.nbytes + 12 * 2**16, abs=512)
        assert (matrix @ torch.ones(1024, 8, device="cuda")).shape == (1024, 8)
        del matrix
        assert torch.cuda.memory_allocated() == 0


def test_a_sparse_gradient_has_a_row_for_each_lookup():
    with on() as recorder:
        table = nn.Embedding(2**16, 64, sparse=True).cuda()
        for _ in range(3):
            table(torch.arange(1024, device="cuda")).sum().backward()
        assert table.weight.grad._values().shape == (3 * 1024, 64)
        assert torch.cuda.memory_allocated() == table.weight.nbytes + 3 * 1024 * (4 * 64 + 8)
        assert recorder.finish().doubts == []


def test_a_sparse_operator_without_a_kernel_is_a_doubt():
    with on() as recorder:
        torch.ones(4, 4, device="cuda").to_sparse().to_sparse_bsr(2)
        (doubt,) = recorder.finish().doubts
    assert "_to_sparse_bsr takes for sparse tensors at test_sparse_and_nested.py:" in doubt


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("make_on", ["cpu", "cuda"])
def test_a_nested_tensor_takes_the_sum_of_its_parts(layout, make_on):
    with on() as recorder:
        parts = [torch.ones(length, 128) for length in (100, 300, 56)]
        x = torch.nested.nested_tensor(parts, layout=layout, device=make_on).to("cuda")
        assert torch.cuda.memory_allocated() == pytest.approx(456 * 128 * 4, abs=2048)
        layer = nn.Linear(128, 16).cuda()
        y = layer(x)
        assert [each.shape for each in y.unbind()] == [(100, 16), (300, 16), (56, 16)]
        y.values().sum().backward()
        assert layer.weight.grad.is_cuda
        assert recorder.finish().doubts == []


@pytest.mark.parametrize(
    ("layout", "length", "use", "is_doubted"),
    [
        (torch.strided, 8192, lambda x: x.softmax(-1), True),
        (torch.strided, 8192, lambda x: x.sum(-1, keepdim=True), True),
        (torch.strided, 8192, lambda x: x.relu() @ torch.ones(512, 8, device="cuda"), True),
        (torch.strided, 8192, lambda x: (x.relu() * 2).half().unbind(), False),
        (torch.strided, 64, lambda x: x.softmax(-1), False),
        (torch.jagged, 8192, lambda x: x.softmax(-1), False),
    ],
)
@pytest.mark.parametrize("make_on", ["cpu", "cuda"])
def test_an_unchecked_kernel_of_the_strided_layout_is_a_doubt_if_large(layout, length, use, is_doubted, make_on):
    with on() as recorder:
        parts = [torch.ones(length, 512), torch.ones(100, 512)]
        use(torch.nested.nested_tensor(parts, layout=layout, device=make_on).cuda())
        doubts = recorder.finish().doubts
    assert ["layout=torch.jagged" in each for each in doubts] == [True] * is_doubted
