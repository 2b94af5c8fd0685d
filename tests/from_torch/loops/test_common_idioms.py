"""Ways of writing a loop, or of using its results, that public repositories have."""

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


def test_a_list_that_an_inner_loop_reads_and_lengthens_does_not_keep_the_steps_from_being_cut(estimate):
    result = estimate("""
        for i in range(90_000):
            starts = [0]
            for at, part in enumerate(torch.zeros(40, 3)):
                starts.append(starts[at] + len(part))
            step(starts[-1])
            if i == 4321: spike(1024)
    """)
    assert result.verdict.fits and result.peak.allocated // GIB == 1 and result.coverage.steps < 20


def test_keywords_that_are_gathered_by_dict_are_known(estimate):
    result = estimate("""
        import os
        def layers(x, condition=None, **_):
            return model(x + condition.sum()) if condition is not None else model(x)
        def forward(x, **given):
            return layers(x, **dict(**given, folder=os.getcwd()))
        for i in range(90_000):
            forward(torch.zeros(8, 256, device="cuda")).sum().backward()
            optimizer.step()
    """)
    assert result.verdict.fits and result.coverage.steps < 20


def test_a_dry_loop_that_misreads_a_librarys_check_now_and_then_still_skips(estimate, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "devices.py").write_text(
        "import enum, torch\nKind = enum.Enum('Kind', 'cpu cuda')\ndef kind_of(step):\n"
        "    for each in Kind:\n        if each.name == torch.device('cuda').type: return each\n    raise ValueError\n"
    )
    result = estimate(f"""
        import sys; sys.path.append({str(folder)!r}); import devices
        for i in range(90_000):
            step()
            if i % 8 == 7: devices.kind_of(i)
    """)
    assert result.verdict.fits and result.coverage.steps < 40


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_results_that_are_kept_in_a_dict_of_lists_have_their_true_number(estimate, device):
    result = estimate(f"""
        import collections, copy
        results = collections.defaultdict(list)
        with torch.no_grad():
            for _ in range(20_000):
                for name, value in copy.copy({{"y": model(torch.zeros(1, 256, device="cuda"))}}).items():
                    results[name].append(value.to({device!r}))
        gallery = torch.cat(results["y"]).cuda(); gallery @ gallery.T
    """)
    assert result.verdict.fits and 0 < result.peak.allocated - 20_000**2 * 4 < 128 * MIB


def test_a_replay_buffer_is_filled_in_episodes_after_the_first(estimate):
    result = estimate("""
        import itertools, operator, random
        class Memory:
            def __init__(self): self.buffer, self.position = [], 0
            def push(self, item):
                if len(self.buffer) < 5000: self.buffer.append(None)
                self.buffer[self.position] = item
                self.position = (self.position + 1) % 5000
        memory, ends, total = Memory(), itertools.cycle([False] * 199 + [True]), 0
        while total < 100_000:
            done = False
            while not done:
                if len(memory.buffer) > 256:
                    step(len([x + 1 for (x,) in random.sample(memory.buffer, 64)]))
                done, total = operator.call(ends.__next__), total + 1
                memory.push((1.0,))
    """)
    assert result.verdict.fits


def test_a_sampler_that_feeds_on_its_own_letters_loads_no_data(estimate):
    result = estimate("""
        letters, embedding = "abcdefgh" * 32, nn.Embedding(256, 256).cuda()
        def encode(text): return torch.tensor([letters.index(each) for each in text]).cuda()
        given = encode("a")
        for _ in range(9000):
            given = encode(letters[torch.multinomial(model(embedding(given)).view(-1).exp(), 1)[0]])
    """)
    assert result.verdict.fits and result.coverage.steps < 50


def test_a_picture_that_is_saved_in_a_run_can_be_read_again(estimate):
    result = estimate("""
        import os
        from PIL import Image
        step()
        Image.new("RGB", (512, 512), "red").save("a.png")
        assert os.path.getsize("a.png") > 512 * 512 * 3 and Image.open("a.png").getpixel((9, 9)) == (255, 0, 0)
    """)
    assert result.verdict.fits


def test_later_epochs_load_a_few_samples_of_batches_that_are_alike(estimate):
    result = estimate("""
        class Images(torch.utils.data.Dataset):
            loaded = 0
            def __len__(self): return 64 * 500 + 9
            def __getitem__(self, at):
                Images.loaded += 1
                return torch.zeros(2048, 256)
        loader = torch.utils.data.DataLoader(Images(), 64, shuffle=True, collate_fn=lambda parts: torch.stack(parts))
        for epoch in range(50):
            before, sizes = Images.loaded, set()
            for x in loader:
                model(x.cuda()).sum().backward(); optimizer.step()
                sizes.add(len(x))
        assert sizes == {64, 9} and Images.loaded - before < 64
    """)
    assert result.verdict.fits and result.peak.allocated > 2 * 64 * 2048 * 256 * 4


def test_a_model_whose_many_cells_each_count_in_a_loop_is_read(estimate):
    result = estimate("""
        class Cell(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(10))
            def forward(self, x):
                states, offset = [x], 0
                for _ in range(4):
                    states.append(sum(self.layers[offset + j](h) for j, h in enumerate(states)))
                    offset += 1
                return states[-1]
        cells = nn.ModuleList(Cell() for _ in range(8)).cuda()
        def run(x):
            for cell in cells: x = cell(x)
            return x.sum()
        for i in range(90_000):
            x = torch.zeros(8, 256, device="cuda")
            (run(x) + run(x) + run(x) + run(x)).backward()
            optimizer.step()
    """)
    assert result.verdict.fits and result.coverage.steps < 20
