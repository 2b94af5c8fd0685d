"""Traces of small programs, against every request that they made to the allocator on an H100 with torch 2.11."""

import zlib

import pytest

from calibration.cases import VARIANTS
from calibration.compare_traces import read_traces, trace
from calibration.differences import Request, differences, most_requested, normalised, requests_of

SMALL = 32 << 10  # semaphores, scalars and CUB's counters are not all modelled
# Each program runs in two of its variants; calibration.compare_traces runs them all.
RECORDS = [
    record
    for record in read_traces("operator")
    if (VARIANTS.index(record["variant"]) + zlib.crc32(record["name"].encode())) % 3 == 0
]
# The most by which the peak may be off, for the programs whose requests are not all derived.
APPROXIMATE = {
    # The same buffers in another order, or a few small ones more or less.
    **dict.fromkeys(("embedding_bag", "index_pairs", "lstm_last", "masked_select", "max_unpool", "multinomial"), 0.01),
    **dict.fromkeys(("inverse", "rnn", "sort_all", "sort_long", "sort_medium", "trilinear"), 0.01),
    **dict.fromkeys(("svd", "unique"), 0.01),
    # cuDNN's workspace for these is larger than the GPU's.
    **dict.fromkeys(("lstm_packed", "lstm_projected", "grid_sample_corners"), 0.05),
    # Derivatives that PyTorch computes out of place under a dispatch mode.
    **dict.fromkeys(("max_all", "maximum"), 0.15),
    # cuDNN's workspace for one variant is twice the predicted one.
    "conv3d_depthwise": 0.5,
}


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: f"{record['name']}, {record['variant']}")
def test_the_trace_makes_the_gpus_requests(record):
    events, strides = trace(record)
    traced, recorded = requests_of(events), [Request(size) for size in record["events"]]
    if record["name"] in APPROXIMATE:
        assert most_requested(traced) == pytest.approx(most_requested(recorded), rel=APPROXIMATE[record["name"]])
        return
    assert strides == record["strides"]
    found = differences(normalised(traced, SMALL), normalised(recorded, SMALL))
    assert [each for each in found if not each.is_workspace] == []
