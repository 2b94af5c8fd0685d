"""The private names of each library. A failure here names what a new release has changed."""

import ast
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch

import memest
from memest.errors import ModelError
from memest.from_torch.gpu.compiler.names import COMPILER
from memest.from_torch.gpu.torch_names import TORCH
from memest.from_torch.libraries.accelerate import ACCELERATE
from memest.from_torch.libraries.bitsandbytes.kernels import BITSANDBYTES
from memest.from_torch.libraries.compressed_tensors import COMPRESSED_TENSORS
from memest.from_torch.libraries.deepspeed.names import DEEPSPEED
from memest.from_torch.libraries.diffusers import DIFFUSERS
from memest.from_torch.libraries.distributed.names import DISTRIBUTED, PIPELINING
from memest.from_torch.libraries.extensions.packages import FLASH_ATTN, XFORMERS
from memest.from_torch.libraries.install import libraries_for_scripts
from memest.from_torch.libraries.launchers import ACCELERATE_LAUNCH, TORCHRUN
from memest.from_torch.libraries.liger import LIGER
from memest.from_torch.libraries.multiprocessing import MULTIPROCESSING
from memest.from_torch.libraries.peft import PEFT
from memest.from_torch.libraries.safetensors import SAFETENSORS
from memest.from_torch.libraries.timm import TIMM
from memest.from_torch.libraries.torchvision.names import TORCHVISION
from memest.from_torch.libraries.transformers.names import TRANSFORMERS
from memest.from_torch.libraries.transformers.zero3 import ZERO3_LOADER
from memest.from_torch.libraries.triton.names import TRITON
from memest.from_torch.session import tracing
from tests.from_torch.cards import H100, OPTIONS

PACKAGE = Path(memest.__file__).parent
# Where each library's private names may stand, under from_torch/.
ADAPTERS = {
    TORCH: ("gpu/private.py", "gpu/spare_key.py", "gpu/torch_names.py"),
    COMPILER: ("gpu/compiler/",),
    DISTRIBUTED: ("libraries/distributed/",),
    PIPELINING: ("libraries/distributed/",),
    DEEPSPEED: ("libraries/deepspeed/",),
    ZERO3_LOADER: ("libraries/transformers/",),
    ACCELERATE: ("libraries/accelerate.py",),
    ACCELERATE_LAUNCH: ("libraries/launchers.py",),
    TORCHRUN: ("libraries/launchers.py",),
    MULTIPROCESSING: ("libraries/multiprocessing.py",),
    BITSANDBYTES: ("libraries/bitsandbytes/",),
    COMPRESSED_TENSORS: ("libraries/compressed_tensors.py",),
    DIFFUSERS: ("libraries/diffusers.py", "libraries/diffusers_attention.py"),
    LIGER: ("libraries/liger.py",),
    PEFT: ("libraries/peft.py",),
    SAFETENSORS: ("libraries/safetensors.py",),
    TIMM: ("libraries/timm.py",),
    TORCHVISION: ("libraries/torchvision/",),
    TRANSFORMERS: ("libraries/transformers/",),
    TRITON: ("libraries/triton/",),
    FLASH_ATTN: ("libraries/extensions/",),
    XFORMERS: ("libraries/extensions/",),
}
OF_PYTHON = {"_asdict", "_bootstrap_inner", "_current_frames", "_exit", "_fields", "_getframe", "_replace"}
TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr", "set", "wrap", "answer"}


def is_private(name):
    return name.isidentifier() and name.startswith("_") and not name.endswith("__") and name != "_"


def listed(library):
    words = (word for names in library.names for word in f"{names.module} {names.paths}".replace(".", " ").split())
    return set(filter(is_private, words))


LISTED = {name for library in ADAPTERS for name in listed(library)}


def foreign_private_names(source):
    """The private names that the code reads, imports or patches, and doesn't define itself."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and node.name not in LISTED:
            own.add(node.name)
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner in ("self", "cls", "super()"):
                own.update({node.attr} - LISTED)
            elif owner != "aten" or not hasattr(torch.ops.aten, node.attr):  # operators are the subject of the rules
                used.add(node.attr)
        elif isinstance(node, ast.AnnAssign) and ast.unparse(node.target) not in LISTED:
            own.add(ast.unparse(node.target))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            used.update(".".join([getattr(node, "module", ""), *(each.name for each in node.names)]).split("."))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in TAKE_A_NAME:
            used.update(str(each.value) for each in node.args[1:2] if isinstance(each, ast.Constant))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.update(LISTED.intersection(node.value.split(".")))
    return set(filter(is_private, used)) - own - OF_PYTHON


@pytest.mark.parametrize("library", ADAPTERS, ids=lambda library: library.names[0].module)
def test_the_installed_release_has_every_listed_name(library):
    pytest.importorskip(library.package)
    library.check()


def without(monkeypatch, module, path):
    """As in a release that has dropped the name. Returns the module."""
    pytest.importorskip(module.partition(".")[0])
    *parents, name = path.split(".")
    monkeypatch.delattr(reduce(getattr, parents, import_module(module)), name)
    return sys.modules[module]


def test_a_missing_name_that_every_trace_needs_stops_it_and_leaves_nothing_patched(monkeypatch):
    without(monkeypatch, "torch.cuda", "graph")
    factory = torch.zeros
    with pytest.raises(ModelError) as caught, tracing(H100, OPTIONS):
        pass
    assert f"needs torch.cuda.graph, which torch {torch.__version__} doesn't" in str(caught.value)
    assert "supports torch 2.11 to" in str(caught.value) and torch.zeros is factory


@pytest.mark.parametrize(
    ("module", "path", "use"),
    [
        ("torch.distributed", "distributed_c10d._get_default_timeout", lambda m: m.init_process_group("nccl")),
        ("peft.peft_model", "load_peft_weights", lambda m: m.PeftModel.load_adapter(None, "folder", "default")),
        ("bitsandbytes", "functional.name2qmap", lambda m: m.nn.Linear4bit(8, 8)),
        ("transformers.generation.utils", "GenerationMixin._sample", lambda m: m.GenerationMixin().generate()),
        (
            "transformers.modeling_utils",
            "PreTrainedModel._load_pretrained_model",
            lambda m: m.PreTrainedModel.from_pretrained("folder"),
        ),
        ("triton.runtime", "Autotuner.check_disk_cache", lambda m: m.KernelInterface()[(1,)]),
    ],
)
def test_a_missing_name_stops_only_the_feature_that_needs_it(monkeypatch, module, path, use):
    library = without(monkeypatch, module, path)
    with tracing(H100, OPTIONS) as recorder, libraries_for_scripts(recorder):
        assert torch.zeros(256, device="cuda").nbytes == recorder.allocated_bytes
        with pytest.raises(ModelError, match=f"needs .*{path}, which .* memest supports {module.partition('.')[0]} "):
            use(library)


@pytest.mark.parametrize("name", ["utilization", "_sleep"])
def test_a_function_that_only_scripts_call_may_be_missing(monkeypatch, name):
    without(monkeypatch, "torch.cuda", name)
    TORCH.check()
    with tracing(H100, OPTIONS):
        assert torch.cuda.is_available() and not hasattr(torch.cuda, name)


def test_the_scan_finds_a_private_name_in_any_form():
    source = """
from torch._a import _b
x._c, getattr(x, "_d"), patches.wrap(x, "_e", f), vars(x)["_orig_mod"], aten._softmax, aten._f, self._own, other._own
"""
    assert foreign_private_names(source) == {"_a", "_b", "_c", "_d", "_e", "_f", "_orig_mod"}


def test_a_private_name_stands_only_in_the_adapter_that_lists_it():
    strays = {}
    for path in (path for folder in ("from_torch", "measure", "patching") for path in (PACKAGE / folder).rglob("*.py")):
        place = path.relative_to(PACKAGE).as_posix().removeprefix("from_torch/")
        allowed = (listed(library) for library, places in ADAPTERS.items() if place.startswith(places))
        if names := foreign_private_names(path.read_text(encoding="utf-8")).difference(*allowed):
            strays[place] = names
    assert strays == {}


def test_the_pretend_gpu_imports_no_library_but_torch_and_numpy():
    imported = set()
    for path in (PACKAGE / "from_torch" / "gpu").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.update([node.module] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names])
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"memest", "numpy", "torch"}
    assert not [name for name in imported if name.startswith("memest.from_torch.") and ".gpu" not in name]
