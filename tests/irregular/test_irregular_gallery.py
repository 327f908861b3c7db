"""The ops of `examples/irregular.py` agree with their twins in PyTorch."""

import irregular
import pytest
import torch


def test_the_example_checks_results_and_gradients(capsys):
    irregular.main()
    counts = [line.split()[-4] for line in capsys.readouterr().out.splitlines()]
    assert counts == ["4", "4", "5", "5", "1", "1"]


@pytest.mark.parametrize("op", irregular.GALLERY, ids=lambda op: op.__name__)
def test_the_interpreter_agrees(op):
    twin, args = irregular.GALLERY[op]
    found = op.reference(*(each.numpy() if torch.is_tensor(each) else each for each in args))
    found = tuple(map(torch.tensor, found)) if isinstance(found, tuple) else torch.tensor(found)
    torch.testing.assert_close(found, twin(*args), rtol=1e-10, atol=1e-10)


def test_decoding_updates_its_cache_in_place():
    query, new, _, pages, lengths = irregular.GALLERY[irregular.paged_decode][1]
    (cache,), result = irregular.normal((4096, 4, 2, 2, 5)), torch.empty_like(query)
    assert irregular.paged_decode.compile(query, new, cache, pages, lengths).workspace_bytes < cache.nbytes // 100
    for step in range(3):
        wanted = irregular.paged_decode_twin(query, new + step, cache, pages, lengths + step)
        irregular.paged_decode(query, new + step, cache, pages, lengths + step, out=(result, cache))
        torch.testing.assert_close((result, cache), wanted, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("op", [irregular.sample_top_p, irregular.suppress], ids=lambda op: op.__name__)
@pytest.mark.parametrize("level", [1e-9, 0.2, 0.9, 1.0])
def test_selections_agree_at_every_level(op, level):
    twin, (*arrays, _) = irregular.GALLERY[op]
    assert torch.equal(op(*arrays, level), twin(*arrays, level))


def test_a_nan_reaches_only_its_own_document():
    """Rows this many are computed in dense blocks, which span documents."""
    args = [*irregular.normal(*[(1, 150, 32)] * 3), torch.tensor([0, 70, 81])]
    wanted = torch.cat(irregular.results_and_gradients(irregular.packed_attention_twin, args))
    others = [*range(70), *range(81, 150)]
    for poisoned in range(3):
        spoiled = [each.clone() for each in args]
        spoiled[poisoned][0, 75, 3] = torch.nan
        found = torch.cat(irregular.results_and_gradients(irregular.packed_attention, spoiled))
        assert found[0, 75, 3].isnan()
        torch.testing.assert_close(found[:, others], wanted[:, others], rtol=1e-10, atol=1e-10)
