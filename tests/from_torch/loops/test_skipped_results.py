"""Code that goes on with the results of a loop, most of whose iterations were skipped."""

import pytest

from memest.units import GIB, MIB

FEATURES = """
import collections, types
class Named(torch.utils.data.Dataset):
    def __len__(self): return 20_000
    def __getitem__(self, at): return torch.zeros(256), f"{{at:05}}.wav"
self = types.SimpleNamespace()
def extract():
    {table} = {empty}
    with torch.no_grad():
        for x, (name,) in torch.utils.data.DataLoader(Named()):
            {table}[name] = model(x.cuda()).cpu()
    return {table}
features = extract()
"""


@pytest.mark.parametrize(
    ("table", "empty"), [("found", "{}"), ("found", "collections.OrderedDict()"), ("self.found", "{}")]
)
def test_results_that_are_kept_by_name_can_be_looked_up(estimate, table, empty):
    after = 'gallery = torch.cat([features[f"{at:05}.wav"] for at in range(16_384)]).cuda(); gallery @ gallery.T'
    result = estimate(FEATURES.format(table=table, empty=empty) + after)
    assert result.verdict.fits and result.coverage.steps < 100
    assert 0 < result.peak.allocated - 16_384**2 * 4 < 128 * MIB


def test_a_key_that_no_loop_stores_is_still_the_scripts_error(estimate):
    result = estimate("settings = {'a': 1}\nfor _ in range(90_000): step()\nsettings['b']")
    assert not result.verdict.fits and "KeyError" in result.coverage.error


@pytest.mark.parametrize(
    "rows",
    [
        "list(features.values())",
        "list({name: x + 1 for name, x in features.items()}.values())",
        "[features[name] for name in sorted(features)]",
        "[x * int(name[:-4]) for name, x in features.items()]",
    ],
)
def test_results_that_are_kept_by_name_have_their_true_number(estimate, rows):
    after = f"gallery = torch.cat({rows}).cuda(); assert len(features) == 20_000; gallery @ gallery.T"
    result = estimate(FEATURES.format(table="found", empty="{}") + after)
    assert result.verdict.fits and 0 < result.peak.allocated - 20_000**2 * 4 < 128 * MIB


def test_settings_that_are_spread_into_a_call_are_known(estimate):
    result = estimate("""
        import argparse
        args = argparse.Namespace(at=4321, size=1024)
        def check(i, at, size, **_):
            if i == at: spike(size)
        for i in range(90_000):
            step()
            args.size += i == 100
            check(i, **vars(args))
    """)
    assert result.verdict.fits and (result.peak.allocated - GIB) // MIB >= 1
    assert "ran it once" not in result.coverage.summary


def test_a_sampler_whose_window_is_full_is_no_doubt(estimate):
    result = estimate("""
        embedding, tokens = nn.Embedding(256, 256).cuda(), torch.zeros(1, 1, dtype=torch.long, device="cuda")
        with torch.no_grad():
            for _ in range(50_000):
                window = tokens[:, -256:]
                spike(window.shape[1] * 4)
                tokens = torch.cat([tokens, model(embedding(window))[:, -1].argmax(-1, keepdim=True)], 1)
    """)
    assert result.verdict.fits and result.peak.allocated // GIB == 1
