import pytest

from paceline import LLM


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def start(request, tiny_llama):
    """Starts an engine in float32, so that its logits are the reference's on any platform."""

    def start(**options):
        return LLM(
            str(tiny_llama),
            platform=request.param,
            dtype="float32",
            skip_tokenizer_init=True,
            **{"kv_cache_memory_bytes": 2**26, **options},
        )

    return start


@pytest.fixture(scope="module")
def llm(start):
    with start() as llm:
        yield llm
