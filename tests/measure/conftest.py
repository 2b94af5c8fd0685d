import pytest
import torch

from tests.measure.networks import UNet, images, trained
from tests.measure.running import export


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def unet():
    """The training export of a small U-Net, with its weights."""
    return export(trained(UNet()), images(2), "train")
