"""Finding a GGUF file, refusing a bad one, and serving a good one with its own tokenizer."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.config import EngineArgs, ModelConfig
from paceline.config.checkpoint_files import take_fingerprint, vocabulary_fingerprint
from paceline.config.files import ModelFiles
from paceline.config.gguf.names import HAS_OTHER_HEAD_ORDER
from paceline.exceptions import ConfigError, ModelLoadError, ValidationError
from paceline.text.auto import get_tokenizer
from tests.support.gguf_files import write_gguf
from tests.support.models import SMOLLM, write_tiny_model

gguf = pytest.importorskip("gguf")

TEXTS = [
    "",
    " Hello,  world!\n\n\tIt's 3.14159 or 1,000,000; I'LL say  42 ½ times.  ",
    "def f(x):\r\n    return x**2  # naïve café, ÅNGSTRÖM",
    "雨が降った。Привет, мир! مرحبا 👩‍👩‍👧 नमस्ते \x00\x7f",
    "<|im_start|>user\nHi<|im_end|> <|endoftext|><|end_of_text|> <s>x</s>",
    *("".join(random.Random(i).choices("ab A1 \n'é雨.,-_/", k=60)) for i in range(40)),
]
CHAT = [{"role": "user", "content": "What is 2 + 2?"}]


def byte_level(name, pre):
    """An `edit` that stores a hub model's tokenizer."""

    def edit(writer):
        files, original = ModelFiles(name), get_tokenizer(name)
        whole = files.read_json("tokenizer.json")
        kinds = {token["id"]: 3 if token["special"] else 4 for token in whole["added_tokens"]}
        tokens = original.convert_ids_to_tokens(range(len(original)))
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_list(tokens)
        writer.add_token_types([kinds.get(index, 1) for index in range(len(tokens))])
        merges = whole["model"]["merges"]
        writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in merges])
        writer.add_eos_token_id(original.eos_token_id)
        writer.add_chat_template(original.chat_template)
        writer.add_sampling_temp(0.3)

    return edit


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return write_tiny_model(tmp_path_factory.mktemp("source"), "llama", **sizes, vocab_size=64)


def load(model):
    return ModelConfig.load(EngineArgs(str(model)))


@pytest.mark.parametrize(
    ("name", "pre"), [(SMOLLM, "smollm"), ("ibm-granite/granite-4.0-350m", "dbrx")]
)
def test_token_ids_are_the_original_tokenizers(source, tmp_path, name, pre):
    file = write_gguf(source, tmp_path / "m.gguf", edit=byte_level(name, pre))
    ours, original = get_tokenizer(file), get_tokenizer(name)
    assert ours.encode_batch(TEXTS) == original.encode_batch(TEXTS)
    assert ours.batch_decode(ours.encode_batch(TEXTS)) == TEXTS
    assert ours.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)
    assert ours.all_special_ids == original.all_special_ids


@pytest.mark.parametrize("has_prefix", [True, False])
def test_token_ids_are_sentencepieces(source, tmp_path, has_prefix):
    import sentencepiece

    with open(tmp_path / "spm", "wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[5:]),
            model_writer=model,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            minloglevel=2,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=has_prefix,
        )
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm"))

    def edit(writer):
        ids = range(original.vocab_size())
        writer.add_tokenizer_model("llama")
        writer.add_token_list([original.id_to_piece(i) for i in ids])
        writer.add_token_scores([original.get_score(i) for i in ids])
        writer.add_token_types([2, 3, 3, *(6 if original.is_byte(i) else 1 for i in ids[3:])])
        writer.add_bos_token_id(1)
        writer.add_add_space_prefix(has_prefix)

    ours = get_tokenizer(write_gguf(source, tmp_path / "m.gguf", edit=edit))
    # As in transformers, a text that starts with a space gets no second one.
    texts = [text.lstrip(" ") if has_prefix else text for text in TEXTS if "<s>" not in text]
    assert ours.encode_batch(texts) == original.encode(texts, add_bos=True)
    assert ours.batch_decode(ours.encode_batch(texts), skip_special_tokens=True) == texts


def test_a_split_model_chats_as_its_source_does(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    source = write_tiny_model(tmp_path / "source", "llama", **sizes, vocab_size=49152)
    edit = byte_level(SMOLLM, "smollm")
    write_gguf(source, tmp_path / "m-BF16.gguf", ["BF16"], edit=edit, split_max_tensors=10)
    params, options = SamplingParams(temperature=0, max_tokens=8), {"platform": "cpu"}
    with LLM(str(source), tokenizer=SMOLLM, **options) as llm:
        expected = llm.chat(CHAT, params, use_tqdm=False)[0].outputs[0].text
    with LLM(str(tmp_path / "m-BF16-00002-of-00003.gguf"), **options) as llm:
        assert llm.chat(CHAT, params, use_tqdm=False)[0].outputs[0].text == expected
        assert llm.get_default_sampling_params().temperature == 0.3
    assert load(tmp_path).fields == load(f"{tmp_path}:bf16").fields
    (tmp_path / "m-BF16-00003-of-00003.gguf").unlink()
    with pytest.raises(ModelLoadError, match=r"has no m-BF16-00003-of-00003.gguf"):
        load(tmp_path)


def test_a_file_needs_no_suffix_and_is_known_by_its_own_bytes(source, tmp_path):
    file = write_gguf(source, tmp_path / "sha256-0123")
    before = take_fingerprint(EngineArgs(str(file)))
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 1}))
    assert load(file).vocab_size == 64 and take_fingerprint(EngineArgs(str(file))) == before
    write_gguf(source, file, ["F16"])
    assert load(file).dtype == "float16" and take_fingerprint(EngineArgs(str(file))) != before


@pytest.mark.parametrize("spelling", ["{}/m-F32.gguf", "{}:F32"])
def test_a_tokenizer_in_gguf_is_known_by_its_file(source, tmp_path, spelling):
    file = write_gguf(source, tmp_path / "m-F32.gguf")
    args = EngineArgs(str(source), tokenizer=spelling.format(tmp_path))
    before = vocabulary_fingerprint(args)
    write_gguf(source, file, edit=lambda writer: writer.add_token_list(["a", "b"]))
    assert vocabulary_fingerprint(args) != before


def test_metadata_is_that_of_the_library_and_outlives_the_files_contents(source, tmp_path):
    """If it were read from a mapping, a file that is being replaced would kill the process."""
    numbers = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
    numbers += ["float32", "float64", "bool"]

    def edit(writer):
        writer.add_custom_alignment(256)
        for kind in numbers:
            getattr(writer, f"add_{kind}")(kind, 1)
        for key, items in {"texts": ["", "雨"], "floats": [0.5, -2.0], "flags": [True]}.items():
            writer.add_array(key, items)

    file = write_gguf(source, tmp_path / "m.gguf", ["Q8_0", "F16"], edit=edit)
    header, theirs = ModelFiles(str(file)).gguf.header, gguf.GGUFReader(file)
    assert [(one.name, one.type, one.shape[::-1], one.offset) for one in header.tensors] == [
        (one.name, one.tensor_type.name, tuple(one.shape), one.data_offset)
        for one in theirs.tensors
    ]
    keys = [*numbers, "texts", "floats", "flags", "general.architecture"]
    expected = [theirs.fields[key].contents() for key in keys]
    file.write_bytes(bytes(file.stat().st_size))
    assert [header[key] for key in keys] == expected


def test_a_model_with_reordered_heads_takes_no_weight_update(source, tmp_path):
    file, reordered = write_gguf(source, tmp_path / "m.gguf"), {HAS_OTHER_HEAD_ORDER: True}
    with LLM(file, platform="cpu", skip_tokenizer_init=True, hf_overrides=reordered) as llm:
        model = llm.llm_engine.model_executor.driver_worker.get_model()
        with pytest.raises(ValidationError, match="heads in another order"):
            model.load_weights([("model.norm.weight", torch.ones(32))])


def adding(name, kind="F32", shape=(1, 4)):
    number = gguf.GGMLQuantizationType[kind]
    return lambda writer: writer.add_tensor(name, np.zeros(shape, np.uint8), raw_dtype=number)


FAULTS = {
    "tensors of type Q2_K, which is not supported": adding("x", "Q2_K", (1, 84)),
    "the tensor blk.0.attn_q.scale, which": adding("blk.0.attn_q.scale"),
    "holds 'rwkv7', which": lambda writer: writer.add_string("general.architecture", "rwkv7"),
    "holds an adapter": lambda writer: writer.add_type("adapter"),
    "too few tensors": lambda writer: writer.add_block_count(2**31),
    "malformed": lambda writer: writer.add_string("llama.attention.head_count", "two"),
    "no llama.block_count": lambda writer: writer.kv_data[0].pop("llama.block_count"),
    "one of 3 parts": lambda writer: writer.add_uint16("split.count", 3),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_is_not_supported_is_named(source, tmp_path, message):
    with pytest.raises(ModelLoadError, match=message) as caught:
        load(write_gguf(source, tmp_path / "m.gguf", edit=FAULTS[message]))
    assert str(caught.value).count("m.gguf") == 1


def test_options_that_do_not_fit_are_explained(source, tmp_path):
    file = str(write_gguf(source, tmp_path / "m.gguf", ["Q8_0"]))
    with pytest.raises(ModelLoadError, match="tokenizer option"):
        get_tokenizer(file)
    with pytest.raises(ConfigError, match="cannot run through transformers"):
        LLM(file, model_impl="transformers", skip_tokenizer_init=True)
    with pytest.raises(ConfigError, match="already quantized, with gguf"):
        LLM(file, quantization="int4", skip_tokenizer_init=True)
    with pytest.raises(ModelLoadError, match=r"no file other\.gguf"):
        load("other.gguf")


def test_a_cut_or_damaged_file_gets_a_short_message(source, tmp_path):
    whole, rng = write_gguf(source, tmp_path / "m.gguf").read_bytes(), random.Random(0)
    for number, size in enumerate([*range(0, 2000, 37), len(whole) // 2, len(whole) - 1]):
        (cut := tmp_path / f"cut-{number}.gguf").write_bytes(whole[:size])
        with pytest.raises(ModelLoadError, match=r"cut short|not a GGUF file"):
            load(cut)
    refused = 0
    for number in range(400):
        at = rng.randrange(1800)
        damaged = whole[:at] + bytes([rng.choice([0, 1, 9, 127, 255])]) + whole[at + 1 :]
        (file := tmp_path / f"{number}.gguf").write_bytes(damaged)
        try:
            load(file)
        except ModelLoadError as error:
            refused += 1
            assert len(str(error).replace(str(file), "")) < 500 and "\n" not in str(error)
    assert refused > 100


def test_reading_a_file_imports_little_and_leaves_the_library_whole(source, tmp_path):
    program = (
        "import sys; from paceline.config.files import ModelFiles;"
        "ModelFiles(sys.argv[1]).read_json('config.json');"
        "assert not {'torch', 'mistral_common', 'sentencepiece'} & set(sys.modules);"
        "import gguf; gguf.GGUFWriter, gguf.quants.dequantize"
    )
    subprocess.run([sys.executable, "-c", program, write_gguf(source, tmp_path / "m")], check=True)
