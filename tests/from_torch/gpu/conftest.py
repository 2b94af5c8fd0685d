import pytest

from memest.from_torch.session import tracing
from tests.from_torch.cards import H100, OPTIONS


@pytest.fixture
def recorder():
    """The test runs on the pretend GPU."""
    with tracing(H100, OPTIONS) as recorder:
        yield recorder
