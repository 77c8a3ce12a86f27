import pytest

from tests.support.models import write_tiny_model
from tests.support.tokenizers import write_tiny_tokenizer


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A random Llama with a tokenizer. Nothing in this folder needs the hub."""
    return write_tiny_tokenizer(write_tiny_model(tmp_path_factory.mktemp("model"), "llama"))
