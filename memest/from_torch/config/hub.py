"""Reads a model's name as people type it, and fetches its configs from the Hugging Face Hub."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from memest.errors import ModelError
from memest.from_torch.libraries.requirements import require
from memest.progress import report_progress

_PREFIX = re.compile(r"(hf\s*:\s*(//)?)?\s*['\"]?((https?://)?(www\.)?(huggingface|hf)\.co/)?", re.IGNORECASE)
_PAGE = re.compile(r"(?P<repo>[^/]+(/[^/]+)?)/(tree|blob|resolve|raw|commit)/(?P<revision>[^/]+)(/(?P<path>.*))?")
_TABS = ("discussions", "commits")
_TIMEOUT = 20  # seconds
_EXAMPLE = "hf:meta-llama/Llama-3.1-8B"


class HubName(NamedTuple):
    repo: str
    revision: str | None = None
    file: str = "config.json"

    def __str__(self) -> str:
        return f"hf:{self.repo}" + (f"@{self.revision}" if self.revision else "")

    def with_file(self, file: str) -> HubName:
        """Another file of the same folder."""
        return self._replace(file=self.file.removesuffix(self.file.rpartition("/")[2]) + file)


def is_hub_name(text: str) -> bool:
    prefix = _PREFIX.match(text.strip())
    return bool(prefix and (prefix[1] or prefix[3]))


def parse_hub_name(text: str) -> HubName:
    """Takes `hf:ORG/NAME`, `hf:ORG/NAME@REVISION`, `hf:ORG/NAME/FOLDER`, or the address of one of the model's pages."""
    name = re.sub(r"\s*([/@])\s*", r"\1", _PREFIX.sub("", text.strip(), count=1))
    name = re.split(r"[?#]", name)[0].strip("/'\" ")
    if page := _PAGE.fullmatch(name):
        repo, revision, path = page["repo"], unquote(page["revision"]), page["path"] or ""
    else:
        name, _, revision = name.partition("@")
        parts = name.split("/")
        repo, path = "/".join(parts[:2]), "" if parts[2:3] and parts[2] in _TABS else "/".join(parts[2:])
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", repo, re.ASCII) or repo.startswith(("datasets/", "spaces/", ".")):
        raise ModelError(
            f"{text.strip()!r} is not the name of a model. Write it as on the model's page, such as {_EXAMPLE}. "
            "Give a config file or a folder by its path, without hf:."
        )
    return HubName(repo, None if revision in ("", "main") else revision, _config_beside(path))


def _config_beside(path: str) -> str:
    folder, _, last = path.rpartition("/")
    return "/".join(filter(None, (folder if "." in last else path, "config.json")))


def fetch_config(name: HubName) -> Path:
    """Downloads only the config, into the Hub's usual cache. Without a network, a cached copy serves."""
    hub = require("huggingface_hub", "Reading a model by its name")
    report_progress(f"Fetching the config of {name.repo}")
    try:
        # This request fails at once without a network, where the download would retry for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(name.repo, name.file, revision=name.revision), timeout=_TIMEOUT)
        return Path(hub.hf_hub_download(name.repo, name.file, revision=name.revision))
    except Exception as error:  # the client lets its HTTP library's errors through, and those differ by release
        if cached := _cached(hub, name):
            return cached
        raise ModelError(_explained(error, name)) from error


def fetch_if_present(name: HubName) -> Path | None:
    """For a file that most models lack. A mirror may not say so, and then a model that has a config lacks it."""
    hub = require("huggingface_hub", "Reading a model by its name")
    try:
        return fetch_config(name)
    except ModelError as error:
        if isinstance(error.__cause__, hub.errors.RemoteEntryNotFoundError):
            return None
        with suppress(ModelError):
            fetch_config(name.with_file("config.json"))
            return None
        raise


def _cached(hub: Any, name: HubName) -> Path | None:
    with suppress(hub.errors.HFValidationError):
        if isinstance(cached := hub.try_to_load_from_cache(name.repo, name.file, revision=name.revision), str):
            return Path(cached)
    return None


def fetch_beside(name: HubName, patterns: Sequence[str], but: str) -> Path | None:
    """Downloads the files that match in the folder of a file, and returns that folder. None leaves it to the cache."""
    hub, folder = require("huggingface_hub", "Reading a model by its name"), name.with_file("").file
    report_progress(f"Fetching the configs and tokenizers of {name.repo}")
    wanted = {"allow_patterns": [folder + each for each in patterns], "ignore_patterns": [but]}
    try:
        with hub.utils.disable_progress_bars():
            return Path(hub.snapshot_download(name.repo, revision=name.revision, **wanted), folder)
    except Exception as error:  # as in fetch_config
        if isinstance(error, hub.errors.LocalEntryNotFoundError):
            return None
        raise ModelError(_explained(error, name)) from error


def _explained(error: Exception, name: HubName) -> str:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    by_path = "download its config.json and give memest that file"
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return f"{name.repo} is gated. Ask for access at https://huggingface.co/{name.repo}, then {log_in}."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{name.repo} has no branch, tag or commit named {name.revision}. Leave it out to read the main branch."
    if isinstance(cause, errors.EntryNotFoundError):
        return (
            f"{name.repo} has no {name.file}, so it is not a model for transformers, and no model_index.json for "
            "diffusers. "
            "If it is an adapter or a GGUF file, name the model that it was made from."
        )
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"The Hub has no model named {name.repo} that you may read. Check the spelling against the model's page, "
            f"as in {_EXAMPLE}. If the model is private, {log_in}."
        )
    if constants.HF_HUB_OFFLINE:
        return f"The config of {name.repo} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or {by_path}."
    if status:
        return f"The Hub answered with HTTP status {status} for {name.repo}. Try again later, or {by_path}."
    return (
        f"The config of {name.repo} is not in the cache, and the Hub can't be reached ({cause or error}). "
        f"Check the network, or {by_path}."
    )
