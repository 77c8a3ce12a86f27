import pytest

from tests.support.models import write_tiny_model
from tests.support.tokenizers import write_tiny_tokenizer


@pytest.fixture(scope="package", autouse=True)
def one_thread_for_each_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="package")
def uneven_llama(tmp_path_factory):
    """SmolLM2's 9 query and 3 KV heads, in three layers, with a tokenizer."""
    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 288}
    folder = write_tiny_model(
        tmp_path_factory.mktemp("uneven"), "llama", num_hidden_layers=3, **sizes
    )
    return write_tiny_tokenizer(folder)
