import jax
import pytest


@pytest.fixture(autouse=True)
def float64(request):
    """Oracles need float64. Tests with "float32" in their name run as users do."""
    with jax.enable_x64("float32" not in request.node.originalname):
        yield
