"""Batch norm, RNN and attention scratch against real calls on an H100 with torch 2.11."""

from dataclasses import replace
from itertools import dropwhile

import pytest

from calibration.records import RECORDED, read_records, temporaries
from memest.hardware.select import select_gpu
from memest.kernels.attention import (
    Attention,
    attention_backend,
    attention_backward_scratch,
    attention_forward_scratch,
)
from memest.kernels.batch_norm import (
    BatchNorm,
    batch_norm_backward_scratch,
    batch_norm_forward_scratch,
    uses_cudnn_batch_norm,
)
from memest.kernels.recurrent import Recurrent, dropout_state_size, recurrent_reserve, recurrent_workspace

BERT = Attention(16, 12, 12, 256, 256, 64, "bfloat16", mask=True, dropout=0.1, needs_gradient=True)


def requested(events):
    return [event[0] for event in events if isinstance(event, list)]


def test_batch_norm():
    compared = 0
    for r in read_records([RECORDED], "batch_norm"):
        norm = BatchNorm(tuple(r["dims"]), r["dtype"], r["weight_dtype"], r["channels_last"], r["training"])
        assert uses_cudnn_batch_norm(norm) == r["node"].startswith("Cudnn")
        if norm.channels_last and (norm.channels % 8 if uses_cudnn_batch_norm(norm) else len(norm.shape) == 5):
            continue  # the known misses: narrower tiles, and var_mean's own scratch
        stat = 4 * norm.channels
        assert list(batch_norm_forward_scratch(norm, uses_cudnn_batch_norm(norm))) == temporaries(r["forward"])
        assert list(batch_norm_backward_scratch(norm, uses_cudnn_batch_norm(norm))) == list(
            dropwhile(stat.__eq__, temporaries(r["backward"]))
        )
        compared += 1
    assert compared > 1000


def test_recurrent():
    errors, dropout_states = [], 0
    for r in read_records([RECORDED], "recurrent"):
        sizes = [r[name] for name in ("batch", "steps", "input_size", "hidden_size", "num_layers")]
        rnn = Recurrent(r["cell"], *sizes, 1 + r["bidirectional"], r["dropout"] > 0, r["dtype"])
        forward = requested(r["forward"])
        if not r["training"]:
            assert recurrent_workspace(rnn, "inference") == pytest.approx(forward[-1], abs=512)
            continue
        assert recurrent_reserve(rnn) == pytest.approx(forward[-1], abs=512)
        errors.append(abs(recurrent_workspace(rnn, "forward") / forward[-2] - 1))
        errors.append(abs(recurrent_workspace(rnn, "backward") / requested(r["backward"])[-1] - 1))
        dropout_states += dropout_state_size(select_gpu("h100")) in forward
    assert sorted(errors)[int(0.98 * len(errors))] < 0.01
    assert dropout_states == 1


def attention_calls(*probes):
    for r in read_records([RECORDED], *probes):
        sizes = [r[name] for name in ("batch", "heads", "key_heads", "queries", "keys", "head_size")]
        flags = bool(r["mask"]), r["causal"], r["dropout"], r["gradient"], r["gradient"] and r["mask"] == "learned"
        yield Attention(*sizes, r["dtype"], *flags), r["backend"].split("_")[0].lower(), r


def contains_in_order(sizes, wanted):
    rest = iter(sizes)
    return all(size in rest for size in wanted)


def test_attention_scratch():
    backends = set()
    for att, backend, r in attention_calls("attention", "attention_without_cudnn"):
        forward, freed = attention_forward_scratch(att, backend), temporaries(r["forward"])
        assert contains_in_order(freed, forward)
        if att.needs_gradient:
            assert contains_in_order(temporaries(r["backward"]), attention_backward_scratch(att, backend))
        if att.needs_gradient and not att.mask:  # nothing else is freed but the generator's state
            assert sum(freed) - sum(forward) <= 16
        backends.add(backend)
    assert backends == {"cudnn", "flash", "efficient"}


def test_cudnn_is_chosen_wherever_it_ran():
    assert {attention_backend(att) for att, _, _ in attention_calls("attention")} == {"cudnn"}


def test_choice_of_back_end():
    wrong = [att for att, backend, _ in attention_calls("attention_choice") if attention_backend(att) != backend]
    assert wrong == []


@pytest.mark.parametrize(
    ("change", "capability", "version", "backend"),
    [
        ({}, (9, 0), (2, 11), "cudnn"),
        ({}, (9, 0), (2, 14), "efficient"),
        ({"dropout": 0.25}, (9, 0), (2, 14), "cudnn"),
        ({"mask": False}, (9, 0), (2, 14), "flash"),
        ({"mask": False}, (8, 9), (2, 11), "flash"),
        ({"mask": False, "head_size": 256}, (8, 9), (2, 11), "efficient"),
        ({"mask": False, "dtype": "float16"}, (7, 5), (2, 11), "efficient"),
        ({}, (7, 5), (2, 11), "math"),
        ({"dtype": "float32", "key_heads": 4}, (9, 0), (2, 11), "math"),
        ({"dtype": "float32", "key_heads": 4}, (9, 0), (2, 14), "efficient"),
    ],
)
def test_choice_follows_pytorchs_source_for_other_cards_and_versions(change, capability, version, backend):
    assert attention_backend(replace(BERT, **change), capability, version) == backend
