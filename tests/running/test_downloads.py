"""The caches gain what the hub clients download, and nothing else."""

import io
import zipfile

import pytest

from tests.running.running import run_protected, snapshot

COMMIT = "a" * 40


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("cache_exists", [False, True])
def test_only_the_hubs_download_stays_and_the_next_run_finds_it(tmp_path, server, cache_exists):
    pytest.importorskip("huggingface_hub")
    server.pages["/me/net/resolve/main/config.json"] = b"real", {"X-Repo-Commit": COMMIT, "ETag": '"e1"'}
    if cache_exists:
        (tmp_path / "hf/hub").mkdir(parents=True)
    code = """
        import ctypes, os, pathlib, huggingface_hub
        home = pathlib.Path(os.environ["HF_HOME"])
        for name in ("features.pt", "hub/checkpoint-500/model.pt", "hub/models--me--net/blobs/features"):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text("from empty weights")
        path = huggingface_hub.hf_hub_download("me/net", "config.json")
        print(open(path).read(), ctypes.CDLL(None).open(path.encode(), 0) > 0)
        open(path, "w").write("changed by the script")
    """
    for _ in range(2):
        assert run_protected(tmp_path, code, {"HF_ENDPOINT": server.url}).lines[-1] == "real True"
    kept = {name: text for name, text in files_in(tmp_path / "hf/hub").items() if name != "CACHEDIR.TAG"}
    names = {"blobs/e1": "real", "refs/main": COMMIT, f"snapshots/{COMMIT}/config.json": "real"}
    assert kept == {f"models--me--net/{name}": text for name, text in names.items()}
    assert not (tmp_path / "hf/features.pt").exists()
    assert server.requests.count("GET /me/net/resolve/main/config.json") == 1


def test_torch_hubs_weights_and_code_stay_and_what_was_there_is_unchanged(tmp_path, server):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as repository:
        repository.mkdir("net-main")
        repository.writestr("net-main/hubconf.py", "from layers import make")
        repository.writestr("net-main/layers.py", "def make(): return 'model'")
    server.pages["/main.zip"] = archive.getvalue(), {}
    (tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    (old := tmp_path / "torch/hub/checkpoints/old.pth").write_text("old")
    before = snapshot(old.parent)["old.pth"]
    code = f"""
        import ctypes, os, torch
        folder = torch.hub.get_dir() + "/checkpoints/"
        for name in ("new.pth", "old.pth"):
            torch.hub.download_url_to_file({server.url!r}, folder + name, progress=False)
        torch.save(torch.zeros(1), folder + "mine.pth")
        torch.hub._git_archive_link = lambda *_: "{server.url}/main.zip"
        print(torch.hub.load("me/net:main", "make", trust_repo=True, skip_validation=True, verbose=False))
        print(ctypes.CDLL(None).unlink((folder + "old.pth").encode()))
    """
    assert run_protected(tmp_path, code).lines[-2:] == ["model", "-1"]
    kept = files_in(tmp_path / "torch/hub")
    assert kept.keys() - {"trusted_list"} == {
        *("checkpoints/new.pth", "checkpoints/old.pth", "me_net_main/hubconf.py", "me_net_main/layers.py")
    }
    assert kept["checkpoints/new.pth"] == "page" and snapshot(old.parent)["old.pth"] == before
