import pytest

from ton_pipeline.packed import backends
from ton_pipeline.packed.backends.cuda.backend import EmulatedCudaBackend
from ton_pipeline.packed.backends.plain import Backend

OTHERS = {"plain": Backend, "as on a GPU": EmulatedCudaBackend}


@pytest.fixture(params=["this device's", *OTHERS])
def each_backend(request, monkeypatch):
    """Runs a test once for each backend, which every `PackedModel` in it then gets."""
    if request.param in OTHERS:
        monkeypatch.setattr(backends, "backend_for", lambda device: OTHERS[request.param])
