import pytest

from memest.errors import OptionError
from memest.hardware.catalogue import CARDS, find_card, generation
from memest.hardware.select import choose_gpu, select_gpu


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("RTX 4090 24GB", ["rtx4090", "RTX-4090", "GeForce RTX 4090", "NVIDIA GeForce RTX 4090", "4090", 4090]),
        ("H100 80GB", ["h100", "NVIDIA H100 80GB HBM3", "h100-sxm"]),
        ("H100 PCIe 80GB", ["NVIDIA H100 PCIe", "h100-80gb-pcie", "h100-pcie-80gb"]),
        ("RTX 4090 Laptop 16GB", ["NVIDIA GeForce RTX 4090 Laptop GPU", "4090 mobile", "rtx4090-16gb-laptop"]),
        ("RTX 3050 Laptop 6GB", ["NVIDIA GeForce RTX 3050 6GB Laptop GPU"]),
        ("RTX 4070 Ti SUPER 16GB", ["4070tisuper"]),
        ("RTX PRO 6000 96GB", ["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"]),
        ("GH200 96GB", ["NVIDIA GH200 480GB"]),
        ("H20 96GB", ["h20"]),
        ("GB10 128GB", ["DGX Spark"]),
        ("A100 40GB", ["a100", "NVIDIA A100-SXM4-40GB", "a100-sxm-40gb"]),
        ("A100 80GB", ["a100-80", "a100_80g", "a10080gb", "NVIDIA A100 80GB PCIe"]),
        ("V100 16GB", ["v100", "Tesla V100-PCIE-16GB"]),
        ("GTX Titan X 12GB", ["titan x", "titanx", "GeForce GTX TITAN X", "Titan X (Maxwell)"]),
        ("Titan X Pascal 12GB", ["TITAN X (Pascal)"]),
        ("GT 750M 2GB", ["gt750m", "GeForce GT 750M"]),
        ("A10 24GB", ["a10"]),
        ("L4 24GB", ["l4"]),
        ("L40S 48GB", ["l40s"]),
        ("RTX 6000 Ada 48GB", ["NVIDIA RTX 6000 Ada Generation"]),
    ],
)
def test_names_are_spelled_loosely(name, spellings):
    assert {select_gpu(spelling).name for spelling in spellings} == {name}


def test_every_card_is_found_by_its_name_and_a_bare_model_is_the_smallest():
    for card in CARDS:
        assert find_card(card.gpu.name) == card
        assert find_card(card.model).gigabytes == min(other.gigabytes for other in CARDS if other.model == card.model)


def test_a_choice_among_memory_sizes_is_stated():
    assert "A100 80GB" in str(choose_gpu("a100").assumptions[0])
    assert (
        choose_gpu("a100-40gb").assumptions == choose_gpu("a100-80").assumptions == choose_gpu("t4").assumptions == ()
    )


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("rtx4099", "RTX 4090"), ("h1000", "H100"), ("a100-60gb", "A100 80GB")],
)
def test_a_wrong_name_gets_the_nearest(name, nearest):
    with pytest.raises(OptionError, match=f"nearest are .*{nearest}"):
        select_gpu(name)


def test_the_rule_for_derived_memory_errs_a_little_low_on_every_reported_card():
    for card in CARDS:
        if card.reported and card.model not in ("B300", "GB10"):  # both offer far less than the box says
            assert 0.97 * card.reported < card.derived <= card.reported, card


@pytest.mark.parametrize(("name", "family"), [("750m", "Kepler"), ("t4", "Turing"), ("3090", "Ampere"), ("l4", "Ada")])
def test_generations(name, family):
    assert generation(select_gpu(name).capability) == family
