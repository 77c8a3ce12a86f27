"""Embeddings and scores against transformers in float32, in batches of mixed lengths."""

import json
import random

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from paceline import LLM, PoolingParams
from paceline.config import PoolerConfig
from paceline.exceptions import ConfigError, ModelLoadError, ValidationError
from tests.models.test_families import write
from tests.support.models import write_tiny_model
from tests.support.parity import FAST_PLATFORMS, random_prompts

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMALL = {"block_size": 16, "max_model_len": 144, "num_gpu_blocks_override": 32}
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Hi",
    "Última página: 雨が降った. " * 9,
    "The lighthouse keeper climbed the spiral stairs every evening. " * 20,
    "New York City is famous for the Metropolitan Museum of Art.",
]
POOLS = {
    "cls_token": lambda states: states[0],
    "mean_tokens": lambda states: states.mean(0),
    "max_tokens": lambda states: states.amax(0),
    "lasttoken": lambda states: states[-1],
}


def write_encoder(folder, family, kind="AutoModel", **fields):
    import transformers

    sizes = {"vocab_size": 1003, "hidden_size": 128, "intermediate_size": 200, "num_labels": 1}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 146}
    sizes |= fields
    config = transformers.AutoConfig.for_model(family, **sizes, pad_token_id=4 * (family != "bert"))
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.ndim == 1 and name.endswith("weight"):
                tensor.uniform_(0.7, 1.5)
            else:
                tensor.normal_(0, 1.2 * max(tensor.shape[-1], 128) ** -0.5)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(1003)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("2", 2), ("1", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_modules(folder, mode, last="Normalize"):
    paths = {"Transformer": "", "Pooling": "1_Pooling", last: f"2_{last}"}
    modules = [
        {"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items() if k
    ]
    (folder / "modules.json").write_text(json.dumps(modules), "utf-8-sig")
    (folder / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{name}": name == mode for name in {*POOLS, mode}}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    return folder


def network(model, kind="AutoModel", dtype=torch.float32, device="cpu"):
    import transformers

    loaded = getattr(transformers, kind).from_pretrained(model, dtype=dtype)
    return loaded.to(device).requires_grad_(False)


def pooled(net, prompts, mode):
    states = (net(torch.tensor([ids], device=net.device)).last_hidden_state[0] for ids in prompts)
    return torch.stack([POOLS[mode](one.float().cpu()) for one in states])


def embeddings(llm, prompts, **options):
    outputs = llm.embed(prompts, use_tqdm=False, **options)
    return torch.tensor([output.outputs.embedding for output in outputs])


def scores(llm, queries, documents, **options):
    outputs = llm.score(queries, documents, use_tqdm=False, **options)
    return torch.tensor([output.outputs.score for output in outputs])


def assert_matches(ours, reference, platform="cpu", tolerance=1e-4):
    """On a GPU the limit is twice the error of transformers' own bfloat16 there."""
    exact = reference()
    if platform == "cuda":
        tolerance = 2 * (reference(dtype=torch.bfloat16, device="cuda") - exact).abs().max()
    error = (ours - exact).abs().max()
    print(f"largest error {error:.7f}, allowed {tolerance:.5f}")
    assert ours.shape == exact.shape and error <= tolerance


def unit(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


@pytest.mark.parametrize(
    ("family", "mode"),
    [("bert", "mean_tokens"), ("roberta", "cls_token"), ("xlm-roberta", "max_tokens")],
)
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_encoders(tmp_path, platform, family, mode):
    model = write_modules(write_encoder(tmp_path, family), mode, last=None)
    prompts = [[max(token, 5) for token in ids] for ids in random_prompts() * 2]  # no padding
    with LLM(
        model, platform=platform, **SMALL | {"max_model_len": 141}, max_num_batched_tokens=9
    ) as llm:
        ours = embeddings(llm, prompts)
    assert_matches(ours, lambda **on: pooled(network(model, **on), prompts, mode), platform)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_cross_encoders(tmp_path, platform, family):
    kind, rng = "AutoModelForSequenceClassification", random.Random(0)
    model = write_encoder(tmp_path, family, kind)
    texts = [" ".join(map(str, rng.sample(range(5, 1000), n))) for n in (9, 1, 40, 100, 7, 23)]
    pairs = Tokenizer.from_file(str(model / "tokenizer.json")).encode_batch(
        [(texts[0], t) for t in texts]
    )

    def reference(**on):
        net = network(model, kind, **on)
        inputs = [torch.tensor([[p.ids], [p.type_ids]], device=net.device) for p in pairs]
        logits = [net(ids, token_type_ids=types).logits[0] for ids, types in inputs]
        return torch.cat(logits).float().sigmoid().cpu()

    with LLM(model, platform=platform, **SMALL | {"max_model_len": 141}) as llm:
        assert_matches(scores(llm, texts[0], texts), reference, platform)


@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_decoders(tmp_path, platform, mode):
    """Saved as Qwen3-Embedding is: no head, and no prefix on the names."""
    whole = write_tiny_model(tmp_path / "whole", "qwen3", tie_word_embeddings=False)
    network(whole, dtype=torch.bfloat16).save_pretrained(model := tmp_path / "bare")
    prompts = random_prompts()
    options = SMALL | {"skip_tokenizer_init": True, "max_num_batched_tokens": 50}
    options["dtype"] = "float32" if platform == "cpu" else "auto"
    with LLM(write_modules(model, mode), platform=platform, **options) as llm:
        ours = torch.cat([embeddings(llm, prompts) for _ in range(2)])
        assert bool(llm.llm_engine.stats.prefix_cache_hits) == (mode == "lasttoken")
    assert_matches(
        ours, lambda **on: unit(pooled(network(model, **on), prompts * 2, mode)), platform
    )


def test_a_generating_model_pools_only_when_asked(tiny_llama):
    options, prompts = SMALL | {"skip_tokenizer_init": True, "platform": "cpu"}, random_prompts()
    with LLM(tiny_llama, **options) as llm, pytest.raises(ValidationError, match="convert"):
        llm.embed(prompts)
    options |= {
        "pooler_config": PoolerConfig(pooling_type="MEAN"),
        "hf_overrides": {"is_matryoshka": True},
    }
    with LLM(tiny_llama, convert="embed", dtype="float32", **options) as llm:
        ours = embeddings(llm, prompts, pooling_params=PoolingParams(dimensions=24))
    assert_matches(ours, lambda: unit(pooled(network(tiny_llama), prompts, "mean_tokens")[:, :24]))


def test_a_decoder_pools_under_its_published_architecture(tmp_path):
    model, prompts = write(tmp_path, "bailing_hybrid"), random_prompts()
    options = SMALL | {"skip_tokenizer_init": True, "platform": "cpu", "dtype": "float32"}
    published = {"architectures": ["BailingMoeV3ForCausalLM"]}
    with LLM(model, convert="embed", hf_overrides=published, **options) as llm:
        ours = embeddings(llm, prompts)
    assert_matches(ours, lambda: unit(pooled(network(model), prompts, "lasttoken")))


def test_a_checkpoint_with_tensorflows_names():
    """Its norms have a gamma and a beta."""
    model, prompts = "google-bert/bert-base-uncased", [[101, 7592, 2088, 102]]
    with LLM(model, platform="cpu", pooler_config=PoolerConfig(pooling_type="CLS")) as llm:
        assert_matches(
            embeddings(llm, prompts), lambda: unit(pooled(network(model), prompts, "cls_token"))
        )


def test_a_real_embedding_model():
    from transformers import AutoTokenizer

    texts = [QUERY, *TEXTS, TEXTS[3] * 3]
    prompts = AutoTokenizer.from_pretrained(EMBEDDER)(texts, truncation=True, max_length=256)
    expected = unit(pooled(network(EMBEDDER), prompts.input_ids, "mean_tokens"))
    with LLM(EMBEDDER, platform="cpu") as llm:
        assert_matches(embeddings(llm, texts, truncate_prompt_tokens=-1), lambda: expected)
        assert_matches(scores(llm, QUERY, TEXTS), lambda: expected[1:-1] @ expected[0])
        for message, call in {
            "Prompt 6.*maximum context length is 256": lambda: llm.embed(texts),
            "is_matryoshka": lambda: llm.embed("a", pooling_params=PoolingParams(dimensions=8)),
            "no room for text": lambda: llm.embed(QUERY, truncate_prompt_tokens=2),
            "2 queries and 5 documents": lambda: llm.score(["a", "b"], TEXTS),
            "does not generate": lambda: llm.generate("a"),
        }.items():
            with pytest.raises(ValidationError, match=message):
                call()


@pytest.mark.parametrize("keep", [None, 20, 15])
def test_a_real_cross_encoder(keep):
    from transformers import AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(RERANKER)(
        [QUERY] * len(TEXTS),
        TEXTS,
        padding=True,
        truncation=bool(keep),
        max_length=keep,
        return_tensors="pt",
    )
    expected = network(RERANKER, "AutoModelForSequenceClassification")(**inputs).logits[:, 0]
    with LLM(RERANKER, platform="cpu") as llm:
        assert_matches(scores(llm, QUERY, TEXTS, truncate_prompt_tokens=keep), lambda: expected)
        with pytest.raises(ValidationError, match="gives no embeddings"):
            llm.embed(QUERY)


@pytest.mark.parametrize(
    ("mode", "last", "options", "message"),
    [
        ("cls_token", "Dense", {}, "Dense"),
        ("weightedmean_tokens", None, {}, "weightedmean"),
        ("cls_token", None, {"runner": "generate"}, "only pools"),
        ("cls_token", None, {"convert": "classify"}, "trained head"),
        ("cls_token", None, {"enable_lora": True}, "enable_lora"),
        ("cls_token", None, {"pooler_config": {"step_tag_id": 1}}, "step_tag_id"),
        ("cls_token", None, {"hf_overrides": {"position_embedding_type": "alibi"}}, "alibi"),
    ],
)
def test_refusals_at_start(tmp_path, mode, last, options, message):
    model = write_modules(write_encoder(tmp_path, "bert"), mode, last)
    with pytest.raises((ConfigError, ModelLoadError), match=message):
        LLM(model, platform="cpu", **options)


@pytest.mark.parametrize(
    ("family", "fields", "activation"),
    [
        ("bert", {"num_labels": 3}, lambda x: x.softmax(-1)),
        ("bert", {"num_labels": 2, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ("qwen2", {"num_labels": 3, "num_key_value_heads": 2}, lambda x: x.softmax(-1)),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 32}, torch.sigmoid),
        ("gemma3_text", {"num_key_value_heads": 2, "head_dim": 32}, torch.sigmoid),
    ],
)
def test_classifiers(tmp_path, family, fields, activation):
    kind, prompts = "AutoModelForSequenceClassification", [[5, 6, 7], list(range(10, 40))]
    model = write_encoder(tmp_path, family, kind, **fields)
    logits = torch.cat([network(model, kind)(torch.tensor([ids])).logits for ids in prompts])
    with LLM(model, platform="cpu", **SMALL | {"max_model_len": 141, "dtype": "float32"}) as llm:
        probs = [output.outputs.probs for output in llm.classify(prompts)]
        torch.testing.assert_close(torch.tensor(probs), activation(logits), atol=1e-4, rtol=0)
        raw = llm.encode(prompts, PoolingParams(use_activation=False), pooling_task="classify")
        ours = torch.stack([output.outputs.data for output in raw])
        torch.testing.assert_close(ours, logits, atol=1e-4, rtol=0)
        if logits.shape[1] == 1:
            template = "{% for m in messages|reverse %}{{ m.content }} 9 {% endfor %}"
            [scored] = llm.score("5", "6", chat_template=template)
            assert [scored.outputs.score] == llm.classify("6 9 5 9")[0].outputs.probs


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_reranker_that_answers_with_a_token(tmp_path, is_tied):
    kind, fields = "AutoModelForCausalLM", {"num_key_value_heads": 2, "head_dim": 32}
    model = write_encoder(tmp_path, "qwen3", kind, **fields, tie_word_embeddings=is_tied)
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    overrides |= {"classifier_from_token": ["30", "20"], "is_original_qwen3_reranker": True}
    options = SMALL | {"max_model_len": 141, "dtype": "float32", "hf_overrides": overrides}
    with LLM(model, platform="cpu", **options) as llm:
        [output] = llm.score("5", "6 7", chat_template="{{ messages[1].content }} 8")
    logits = network(model, kind)(torch.tensor([output.prompt_token_ids])).logits[0, -1]
    assert output.outputs.score == pytest.approx(logits[[30, 20]].softmax(0)[1].item(), abs=1e-4)
