"""Bags of every kind against PyTorch: empty ones, repeated ids and padding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import arrays, assert_matches_torch

import einkern as ek

IDS, OFFSETS = np.array([4, 1, 1, 0, 2, 2, 5, 1, 3]), np.array([0, 0, 3, 4, 6, 9])
TABLE, WEIGHTS = arrays((6, 5), (9,))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("ids", "offsets", "options"),
    [
        (IDS, OFFSETS[:-1], {}),
        (IDS, OFFSETS, {"include_last_offset": True}),
        (IDS, OFFSETS, {"padding_idx": -4}),
        (IDS.reshape(3, 3), None, {"padding_idx": 1}),
    ],
    ids=["offsets", "last offset", "padding", "rows"],
)
def test_each_mode(run, mode, ids, offsets, options):
    def theirs(table):
        starts = None if offsets is None else torch.tensor(offsets)
        return F.embedding_bag(torch.tensor(ids), table, starts, mode=mode, **options)

    assert_matches_torch(run, lambda x: ek.nn.embedding_bag(ids, x, offsets, mode=mode, **options), theirs, TABLE)


def test_weighted_sums(run):
    assert_matches_torch(
        run,
        lambda x, w: ek.nn.embedding_bag(IDS, x, OFFSETS, mode="sum", per_sample_weights=w),
        lambda x, w: F.embedding_bag(torch.tensor(IDS), x, torch.tensor(OFFSETS), mode="sum", per_sample_weights=w),
        TABLE,
        WEIGHTS,
    )


@pytest.mark.parametrize(("ids", "offsets"), [(IDS + 1, OFFSETS), (IDS - 1, OFFSETS), (IDS, OFFSETS * 2)])
def test_an_id_or_an_offset_out_of_bounds(ids, offsets):
    with pytest.raises(ek.BoundsError):
        ek.nn.embedding_bag(ids, TABLE, offsets)
