import json

import pytest
import torch

from paceline import EngineArgs, SamplingParams
from paceline.config.drafter import read_speculation
from paceline.exceptions import ConfigError, ModelLoadError
from tests.server.launch import serving
from tests.speculation.heads import DRAFT_VOCAB, RandomHead
from tests.speculation.support import METHODS, generate, start, start_with_edited_drafter

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def read(**options):
    return read_speculation(EngineArgs("unused", **options))


@pytest.mark.parametrize(
    ("options", "lookup"),
    [
        ({"speculative_config": NGRAM}, (5, 5)),
        ({"speculative_config": json.dumps(NGRAM | {"prompt_lookup_max": 3})}, (3, 3)),
        ({"speculative_config": NGRAM | {"method": "ngram_gpu", "prompt_lookup_min": 7}}, (7, 7)),
        ({"speculative_config": {"model": "[ngram]"}, "spec_tokens": 2}, (5, 5)),
        ({"spec_method": "ngram", "spec_tokens": 2}, (5, 5)),
    ],
)
def test_vllms_spellings(options, lookup):
    found = read(**options)
    assert (found.method, found.max_length, found.lookup) == ("ngram", 2, lookup)


@pytest.mark.parametrize("value", [None, {}, "", {"method": None}])
def test_nothing_means_off(value):
    assert read(speculative_config=value) is None


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"method": "medusa"}, "one of none, ngram, draft_model, .*, but got 'medusa'"),
        ({"method": ["ngram"]}, "method must be one of"),
        ({"num_speculative_token": 3}, "Did you mean 'num_speculative_tokens'"),
        ({"num_speculative_tokens": 0}, "from 1 to 32"),
        ({"num_speculative_tokens": None}, "needs the key num_speculative_tokens"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "min is 4.*max, which is 2"),
        ({"model": "some/model"}, "model does not apply to the method ngram"),
        ({"suffix_decoding_corpus_tokens": 9}, "corpus_tokens does not apply to any method but"),
        ({"method": "suffix", "prompt_lookup_max": 2}, "max does not apply to the method suffix"),
        ({"method": "suffix", "suffix_decoding_max_tree_depth": 0}, "from 1 to 64"),
        ({"method": "eagle"}, "needs a drafter"),
        ({"method": "eagle", "model": "a", "prompt_lookup_min": 1}, "lookup_min does not apply"),
        ({"draft_tensor_parallel_size": 2}, "must be 1"),
        ({"rejection_sample_method": "synthetic"}, "one of standard"),
    ],
)
def test_bad_keys_are_refused_by_name(keys, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(speculative_config=NGRAM | keys)


def test_options_that_do_not_go_together(target):
    with pytest.raises(ConfigError, match="spec_tokens differs"):
        read(speculative_config=NGRAM, spec_tokens=3)
    with pytest.raises(ConfigError, match="logits_processors cannot be used"):
        read(speculative_config=NGRAM, logits_processors=["a:B"])
    with pytest.raises(ConfigError, match="no tokens to speculate on"):
        start(target, NGRAM, convert="embed", runner="pooling")


def test_the_method_is_found_from_the_drafter(sibling, tmp_path):
    third = RandomHead("eagle3", draft_vocab_size=DRAFT_VOCAB).write(tmp_path / "head")
    named = RandomHead("eagle").write(tmp_path / "EAGLE-tiny")
    for model, method in [(sibling, "draft_model"), (third, "eagle3"), (named, "eagle")]:
        assert read(spec_model=str(model), spec_tokens=1).method == method
    with pytest.raises(ConfigError, match=r"is 'eagle', but .* is a head for 'eagle3'"):
        read(spec_model=third, spec_tokens=1, spec_method="eagle")


@pytest.mark.parametrize(
    ("method", "fields", "complaint"),
    [
        ("draft_model", {"vocab_size": 1000}, "vocabulary of 1000 tokens, but .* has 1003"),
        ("eagle", {"vocab_size": 2000}, "vocabulary of 2000 tokens, but .* has 1003"),
        ("eagle", {"hidden_size": 128}, "hidden size of 128, but .* has 64"),
        ("eagle3", {"hidden_size": 32}, "hidden size of 32, but .* has 64"),
        ("eagle3", {"target_hidden_size": 96}, "hidden size of 96, but .* has 64"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 9]}, r"\[1, 9\], but .* has 7"),
        ("dflash", {"hidden_size": 32}, "hidden size of 32, but .* has 64"),
        ("dspark", {"aux_hidden_state_layer_ids": [1, 8]}, r"\[1, 8\] layers, but .* has 7"),
    ],
)
def test_a_misfit_is_refused_before_any_weights_are_read(
    target, speculations, tmp_path, method, fields, complaint
):
    with pytest.raises(ConfigError, match=complaint):
        start_with_edited_drafter(target, speculations[method], fields, tmp_path)


def test_a_token_map_must_stay_in_the_vocabulary(target, tmp_path):
    head = RandomHead("eagle3", draft_vocab_size=DRAFT_VOCAB)
    head.tensors["d2t"] = torch.full((DRAFT_VOCAB,), 500)
    with pytest.raises(ModelLoadError, match="from 500 to 1399, but the vocabulary has 1003"):
        start(target, {"model": head.write(tmp_path), "num_speculative_tokens": 2})


@pytest.mark.parametrize("method", METHODS[2:])
def test_dummy_weights(target, speculations, method):
    with start(target, speculations[method], load_format="dummy") as llm:
        generate(llm, SamplingParams(seed=0, max_tokens=20, ignore_eos=True))
        assert llm.llm_engine.stats.num_accepted_tokens > 0


def test_a_target_in_transformers_takes_drafts_but_no_head(target, speculations):
    params, options = SamplingParams(temperature=0), {"model_impl": "transformers"}
    with start(target, **options) as llm:
        [expected] = generate(llm, params, [[5, 6]])
    with start(target, speculations["draft_model"], **options) as llm:
        assert generate(llm, params, [[5, 6]])[0].outputs == expected.outputs
        assert llm.llm_engine.stats.num_accepted_tokens > 0
    with pytest.raises(ConfigError, match="whose states a head for eagle cannot read"):
        start(target, speculations["eagle"], **options)


def test_a_server_streams_the_same_text_and_counts_drafts(target, speculations, tmp_path):
    settings = {"temperature": 1.0, "seed": 1, "max_tokens": 60, "logprobs": 1, "ignore_eos": True}
    with start(target) as llm:
        [whole] = llm.generate("the answer", SamplingParams(**settings), use_tqdm=False)
        stop = [c for c in whole.outputs[0].text if c.isascii() and c.isalnum()][-1]
        [cut] = llm.generate("the answer", SamplingParams(**settings, stop=stop), use_tqdm=False)
    flags = "--dtype=float32", "--max-model-len=128", "--kv-cache-memory-bytes=8M"
    config = json.dumps(speculations["draft_model"])
    with serving(tmp_path, target, *flags, "--speculative-config", config) as server:
        for result, more in [(whole, {}), (cut, {"stop": stop})]:
            events = server.events("/v1/completions", prompt="the answer", **settings, **more)
            choices, [output] = [event["choices"][0] for event in events], result.outputs
            assert "".join(choice["text"] for choice in choices) == output.text
            values = [v for c in choices if c["logprobs"] for v in c["logprobs"]["token_logprobs"]]
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            assert values == pytest.approx([scores[token].logprob for token, scores in pairs])
        counts = {
            name: server.metric(f"spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        }
        by_position = [
            server.metric("spec_decode_num_accepted_tokens_per_pos_total", position=str(at))
            for at in range(3)
        ]
        assert server.metric("spec_decode_draft_length") == 3
    assert 0 < counts["drafts"] < counts["accepted_tokens"] < counts["draft_tokens"]
    assert sum(by_position) == counts["accepted_tokens"]
