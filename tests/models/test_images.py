"""Every tower against transformers, with two images of different sizes that chunks cut."""

import functools
from contextlib import contextmanager

import pytest

from tests.support import images
from tests.support.images import CASES, check, generate, prompts_for

GPU = pytest.mark.gpu


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(
        lambda case, **text: images.write_model(tmp_path_factory.mktemp("model"), case, **text)
    )


@contextmanager
def running(*args, **options):
    engine = images.start(*args, **options)
    try:
        yield engine
    finally:
        engine.shutdown()


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("case", CASES)
def test_a_family_reads_images_as_transformers_does(model_of, case, platform):
    model, prompts = model_of(case), prompts_for(case)
    with running(model, platform) as engine:
        assert engine.info.media, engine.info.why_no_media
        assert engine.info.plain_ops == []
        scored, cached = generate(engine, prompts, prompt_logprobs=5), generate(engine, prompts)
    assert cached[0][2] >= 48
    check(model, prompts * 2, scored + cached, "cuda" if platform == "cuda" else None)
