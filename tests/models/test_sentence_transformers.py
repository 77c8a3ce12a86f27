"""Folders that sentence-transformers saves give the embeddings and scores that it gives."""

import json

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from paceline import LLM, PoolingParams
from paceline.exceptions import ModelLoadError, ValidationError
from tests.models.test_pooling import embeddings, scores, write_encoder
from tests.support.models import write_tiny_model
from tests.support.tokenizers import write_tiny_tokenizer

TEXTS = ["7 8 9", " ".join(map(str, range(20, 60))), "11"]
PROMPTS = {"prompts": {"query": "5 6 ", "document": "12 "}, "default_prompt_name": "query"}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<think>{% endif %}"
)
PARTS_TEMPLATE = TEMPLATE.replace("m.content", "m.content[0].text")
OPTIONS = {"platform": "cpu", "dtype": "float32", "num_gpu_blocks_override": 32}


def edit(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write_base(folder, kind="AutoModel", **settings):
    write_encoder(folder, "bert", kind)
    generic = {"tokenizer_class": "TokenizersBackend", "pad_token": "0", "sep_token": "2"}
    inputs = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    # The tokens are digits, which as special tokens must not match inside other numbers.
    listed = {n: {"content": n, "single_word": True, "special": True} for n in "02"}
    settings |= generic | inputs | {"added_tokens_decoder": listed}
    edit(folder / "tokenizer_config.json", settings)
    return str(folder)


def save(folder, base, mode="mean", *, normalize=True, include_prompt=True, module=None, **model):
    network = Transformer(base, model_kwargs={"dtype": "float32"}, **module or {})
    modules = [network, Pooling(network.get_embedding_dimension(), mode, include_prompt)]
    whole = SentenceTransformer(modules=modules + [Normalize()] * normalize, device="cpu", **model)
    whole.max_seq_length = 24
    whole.save(str(folder), create_model_card=False)
    return str(folder)


def assert_same_embeddings(folder):
    reference = SentenceTransformer(folder, device="cpu")
    with LLM(folder, **OPTIONS) as llm:
        for name in [None, *filter(reference.prompts.get, reference.prompts)]:
            params = PoolingParams(prompt_name=name, truncate_prompt_tokens=-1)
            expected = reference.encode(TEXTS, prompt_name=name, convert_to_tensor=True)
            ours = embeddings(llm, TEXTS, pooling_params=params)
            torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
        vectors = reference.encode(TEXTS)
        ours = scores(llm, TEXTS[0], TEXTS, truncate_prompt_tokens=-1)
        expected = reference.similarity(vectors[0], vectors)[0]
        torch.testing.assert_close(ours, expected, atol=2e-3, rtol=1e-4)
        with pytest.raises(ValidationError, match="prompt_name"):
            llm.embed("7", pooling_params=PoolingParams(prompt_name="other"))


@pytest.mark.parametrize(
    "settings",
    [
        PROMPTS | {"truncate_dim": 40},
        PROMPTS | {"include_prompt": False, "normalize": False, "similarity_fn_name": "dot"},
        PROMPTS | {"include_prompt": False, "mode": "cls", "similarity_fn_name": "manhattan"},
        {"module": {"processing_kwargs": {"text": {"max_length": 9}}}},
        {"module": {"processor_kwargs": {"truncation_side": "left"}}},
        {"similarity_fn_name": "euclidean", "mode": "max"},
    ],
)
def test_an_encoder(tmp_path, settings):
    assert_same_embeddings(save(tmp_path / "saved", write_base(tmp_path), **settings))


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        (
            TEMPLATE,
            {"module": {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}},
        ),
        (PARTS_TEMPLATE, {"prompts": {"query": "is"}, "default_prompt_name": "query"}),
    ],
)
def test_a_decoder_that_embeds_messages(tmp_path, template, settings):
    write_tiny_tokenizer(write_tiny_model(tmp_path, "llama"))
    edit(tmp_path / "tokenizer_config.json", {"chat_template": template, "pad_token": "<pad>"})
    assert_same_embeddings(save(tmp_path / "saved", str(tmp_path), "lasttoken", **settings))


def test_a_cross_encoder(tmp_path):
    base, folder = write_base(tmp_path, "AutoModelForSequenceClassification"), str(tmp_path / "to")
    edit(tmp_path / "config.json", {"sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}})
    model = CrossEncoder(base, max_length=24, activation_fn=torch.nn.Identity(), **PROMPTS)
    model.save(folder, create_model_card=False)
    pairs = [(TEXTS[0], text) for text in TEXTS]
    expected = CrossEncoder(folder, device="cpu").predict(pairs, convert_to_tensor=True)
    with LLM(folder, **OPTIONS) as llm:
        ours = scores(llm, TEXTS[0], TEXTS, truncate_prompt_tokens=-1)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    save(base / "saved", write_base(base))
    return base / "saved"


MODULE, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("file", "changes", "name"),
    [
        (MODULE, {"transformer_task": "fill-mask"}, "transformer_task"),
        (MODULE, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler"),
        (MODULE, {"modality_config": {"image": {}}}, "modality_config"),
        (MODULE, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        (MODULE, {"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (MODULE, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (MODEL, {"model_type": "SparseEncoder"}, "model_type"),
        (MODEL, {"default_prompt_name": "absent"}, "default_prompt_name"),
        (MODEL, {"truncate_dim": "8"}, "truncate_dim"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_any_other_setting_is_refused_by_name(saved, file, changes, name):
    before = (saved / file).read_text()
    edit(saved / file, changes)
    try:
        with pytest.raises(ModelLoadError, match=f"{file}.*{name}"):
            LLM(saved, **OPTIONS)
    finally:
        (saved / file).write_text(before)
