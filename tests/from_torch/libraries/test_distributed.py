import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import memest
from memest.errors import OptionError
from memest.from_torch.libraries.install import libraries_for_scripts
from memest.from_torch.session import tracing
from memest.hardware.select import choose_gpu
from memest.options import Options
from memest.units import MIB

WIDTH, BLOCKS = 2048, 6
BLOCK = 4 * WIDTH * WIDTH


def blocks():
    with torch.device("meta"):
        return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.ReLU()) for _ in range(BLOCKS)))


@pytest.fixture
def rank_zero():
    with tracing(choose_gpu("h100").gpu, Options.of(devices=4)) as recorder, libraries_for_scripts(recorder):
        yield recorder


def test_ddp_adds_buckets_as_large_as_the_gradients_and_nccl():
    alone, one_of_four = (memest.estimate(blocks(), (2, WIDTH), gpu="h100", **more) for more in ({}, {"devices": 4}))
    assert one_of_four.peak.allocated - alone.peak.allocated == pytest.approx(BLOCKS * BLOCK, abs=MIB)
    context = [each.peak.process - each.peak.reserved for each in (alone, one_of_four)]
    assert context[1] - context[0] == (70 + 106 + 4 + 24 * (6 + 12)) * MIB
    assert any("measurement with one rank" in each and "not measured" in each for each in one_of_four.assumptions)
    assert not dist.is_initialized()


def test_fsdp_shards_the_state_and_gathers_a_few_blocks_at_a_time():
    result = memest.estimate(blocks(), (2, WIDTH), devices=8, parallel="fsdp", ema=True)
    assert result.totals.optimizer == 2 * BLOCKS * BLOCK // 8
    shards = 2 * BLOCKS * BLOCK // 8  # with the average's
    assert (
        shards + BLOCK < memest.estimate(blocks(), (2, WIDTH), devices=8, parallel="fsdp", mode="infer").peak.allocated
    )
    assert result.totals.weights == shards
    assert result.peak.reserved > result.peak.allocated + BLOCK  # each stream has its own pool


def test_ddp_copes_with_a_weight_that_gets_no_gradient():
    model = blocks()
    model.spare = nn.Parameter(torch.empty(8, device="meta"))
    assert any("spare gets no gradient" in each for each in memest.estimate(model, (2, WIDTH), devices=2).assumptions)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel": "fsdp"}, "needs the number of GPUs"),
        ({"parallel": "tensor", "devices": 2}, "tensor.? is not modelled"),
        ({"parallel": "fsdp", "devices": 2, "quantize": "int8"}, "can't shard the 8-bit weights"),
        ({"devices": 10**9}, "at most 65,536"),
    ],
)
def test_what_is_not_modelled_is_refused(settings, message):
    with pytest.raises(OptionError, match=message):
        memest.estimate(blocks(), (2, WIDTH), **settings)


def test_a_script_finds_what_torchrun_and_nccl_would_give_it(rank_zero):
    dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, 4, "nccl")
    dist.all_gather_object(gathered := [None] * 4, {"loss": 1})
    dist.all_gather(sizes := [torch.zeros(1, dtype=torch.int64).cuda() for _ in range(4)], torch.tensor([7]).cuda())
    dist.barrier()
    assert (gathered, [each.item() for each in sizes]) == ([{"loss": 1}] * 4, [7] * 4)
    ranks = []
    torch.multiprocessing.spawn(ranks.append, nprocs=4)
    assert ranks == [0]


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (lambda: dist.recv(torch.ones(1).cuda()), "recv from any rank"),
        (lambda: nn.DataParallel(nn.Linear(2, 2)), "nn.DataParallel"),
    ],
)
def test_other_parallelism_in_a_script_is_refused_by_name(rank_zero, start, name):
    dist.init_process_group("nccl")
    with pytest.raises(OptionError, match=f"uses {name}"):
        start()


def test_a_model_that_is_sharded_from_meta_is_initialised_saved_and_loaded(rank_zero, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("nccl")
    model = fully_shard(blocks()).to_empty(device="cuda")
    model[0][0].reset_parameters()
    nn.init.normal_(model[1][0].weight)
    whole = {f"{block}.0.weight": torch.empty(WIDTH, WIDTH) for block in range(BLOCKS)}
    set_model_state_dict(model, whole, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "last")
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / "last")
    assert rank_zero.live_bytes == BLOCKS * BLOCK // 4 and not rank_zero.finish().doubts


@pytest.mark.parametrize(
    ("call", "doubt"),
    [
        (lambda x: dist.send(x, 1), "didn't run them all"),
        (lambda x: dist.all_to_all_single(x.clone(), x, [1, 3, 2, 2], [1, 3, 2, 2]), "a share of its own size"),
        (lambda x: dist.all_to_all_single(x.clone(), x), None),
    ],
)
def test_traffic_that_may_make_the_ranks_differ_is_a_doubt(rank_zero, call, doubt):
    dist.init_process_group("nccl")
    call(torch.ones(8).cuda())
    doubts = rank_zero.finish().simulation(rank_zero.gpu).doubts
    assert [doubt in each for each in doubts] == [True] * bool(doubt)


def test_a_group_takes_a_timeout_and_can_be_split(rank_zero):
    dist.init_process_group("nccl")
    with warnings.catch_warnings(action="ignore"):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    assert dist.get_process_group_ranks(dist.split_group(split_ranks=[[0, 2], [1, 3]])) == [0, 2]


def test_attention_runs_on_heads_that_are_sharded_and_a_gather_is_one_tensor(rank_zero):
    from torch.distributed.tensor import DTensor, Shard

    mesh = dist.init_device_mesh("cuda", (4,))
    q = DTensor.from_local(torch.empty(2, 2, 512, 64, device="cuda", requires_grad=True), mesh, [Shard(1)])
    assert nn.functional.scaled_dot_product_attention(q, q, q).to_local().shape == (2, 2, 512, 64)
    rows = DTensor.from_local(torch.empty(MIB, device="cuda"), mesh, [Shard(0)])
    before = rank_zero.allocated_bytes
    rows.full_tensor()
    assert rank_zero.allocated_bytes - before == 4 * rows.to_local().nbytes


@pytest.mark.parametrize("device_id", [0, None])
def test_fsdp1_reduces_and_offloads_the_gradients_of_weights_that_move_in_each_step(rank_zero, device_id):
    from torch.distributed import fsdp

    dist.init_process_group("nccl")
    model = fsdp.FullyShardedDataParallel(
        nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(BLOCKS))),
        cpu_offload=fsdp.CPUOffload(offload_params=True),
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16),
        device_id=device_id,
        use_orig_params=True,
    )
    for _ in range(2):
        model(torch.ones(2, WIDTH, device="cuda")).sum().backward()
    assert [(each.grad.is_cpu, each.grad.nbytes) for each in model.parameters()] == [(True, BLOCK // 4)] * BLOCKS
    assert rank_zero.finish().host.pinned == 2 * BLOCKS * BLOCK // 4  # the shards and their gradients
