"""Models by name, against a mock of the Hub that lives in the HTTP client: no socket is opened."""

import sys

import pytest

import memest
from memest.errors import ModelError
from memest.from_torch.config.hub import HubName, parse_hub_name
from memest.front_ends import kind_of

hub = pytest.importorskip("huggingface_hub")
httpx = sys.modules[type(hub.get_session()).__module__.partition(".")[0]]  # httpx2 from release 2 of the Hub's client


class MockHub:
    def __init__(self, config):
        self.config, self.paths, self.reachable, self.is_mirror = config, [], True, False

    def __call__(self, request):
        if not self.reachable:
            raise httpx.ConnectError("Name or service not known")
        self.paths.append(request.url.path)
        organisation, name, _, revision, file = [*request.url.path.strip("/").split("/", 4), "", "", "", ""][:5]
        refusals = [
            (name == "gated", 401, "GatedRepo"),
            (name == "busy", 503, ""),
            (self.is_mirror and file != "config.json", 403, ""),
            ((organisation, name) not in (("acme", "tiny"), ("acme", "adapter")), 401, "RepoNotFound"),
            (revision not in ("main", "v2"), 404, "RevisionNotFound"),
            (name == "adapter" or file != "config.json", 404, "EntryNotFound"),
        ]
        for applies, status, code in refusals:
            if applies:
                return httpx.Response(status, headers={"X-Error-Code": code})
        headers = {"X-Repo-Commit": "a" * 40, "ETag": '"abc"', "Content-Length": str(len(self.config))}
        return httpx.Response(200, headers=headers, content=self.config if request.method == "GET" else b"")


@pytest.fixture
def mock_hub(save_config, tmp_path, monkeypatch):
    served = MockHub((save_config() / "config.json").read_bytes())
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(served)))
    yield served
    hub.set_client_factory(hub.utils._http.default_client_factory)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("hf:acme/tiny", HubName("acme/tiny")),
        (" HF: acme / tiny/ ", HubName("acme/tiny")),
        ("hf://acme/tiny", HubName("acme/tiny")),
        ("hf:gpt2", HubName("gpt2")),
        ("hf:acme/tiny@refs/pr/1", HubName("acme/tiny", "refs/pr/1")),
        ("hf:acme/tiny/text_encoder", HubName("acme/tiny", None, "text_encoder/config.json")),
        ("hf:https://huggingface.co/acme/tiny", HubName("acme/tiny")),
        ("https://huggingface.co/acme/tiny/tree/v2", HubName("acme/tiny", "v2")),
        ("https://huggingface.co/acme/tiny/blob/main/config.json?download=true", HubName("acme/tiny")),
        ("hf.co/acme/tiny-1.5b/discussions/3", HubName("acme/tiny-1.5b")),
    ],
)
def test_a_name_is_read_as_people_type_it(typed, expected):
    assert (kind_of(typed), parse_hub_name(typed)) == ("config", expected)


@pytest.mark.parametrize("typed", ["hf:", "hf:Llama 3 8B", "hf:../config.json", "hf:datasets/acme/texts"])
def test_what_is_no_name_is_refused(typed):
    with pytest.raises(ModelError, match="is not the name of a model"):
        parse_hub_name(typed)


def test_only_the_config_is_fetched_and_the_cache_serves_without_a_network(mock_hub, save_config):
    by_name = memest.estimate("hf:acme/tiny@v2", "1x16", mode="infer")
    asked = {path.removeprefix("/acme/tiny/resolve/v2/") for path in mock_hub.paths if "/resolve/" in path}
    assert asked == {"model_index.json", "config.json"}  # the first, which it lacks, would make it a pipeline
    assert by_name.model == "hf:acme/tiny@v2"
    mock_hub.reachable = False
    offline, from_folder = (memest.estimate(each, "1x16", mode="infer") for each in ("hf:acme/tiny@v2", save_config()))
    assert by_name.peak == offline.peak == from_folder.peak


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/tini", "no model named acme/tini.*Check the spelling"),
        ("acme/gated", "is gated. Ask for access.*hf auth login"),
        ("acme/tiny@v9", "no branch, tag or commit named v9"),
        ("acme/adapter", "has no config.json.*name the model that it was made from"),
        ("acme/busy", "status 503.*Try again later"),
    ],
)
def test_each_refusal_of_the_hub_names_its_cure(mock_hub, name, message):
    with pytest.raises(ModelError, match=message):
        memest.estimate(f"hf:{name}")


def test_a_gated_pipeline_is_said_to_be_gated_whatever_the_options(mock_hub):
    with pytest.raises(ModelError, match="is gated"):
        memest.estimate("hf:acme/gated", offload="models")


def test_without_a_network_it_says_so(mock_hub):
    mock_hub.reachable = False
    with pytest.raises(ModelError, match=r"can't be reached.*download its config\.json"):
        memest.estimate("hf:acme/tiny")


@pytest.mark.parametrize(
    ("library", "settings"), [("transformers", {}), ("peft", {"lora": 4}), ("bitsandbytes", {"quantize": "nf4"})]
)
def test_a_missing_library_gets_its_install_command(save_config, monkeypatch, library, settings):
    folder = save_config()
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModelError, match=rf"needs {library}, which is not installed. Run: pip install \"?{library}"):
        memest.estimate(folder, "1x16", **settings)


def test_a_mirror_that_refuses_a_missing_file_still_gives_the_model(mock_hub):
    mock_hub.is_mirror = True
    assert memest.estimate("hf:acme/tiny", "1x8").model == "hf:acme/tiny"
