"""How command lines, config files and variables become options."""

import ast
import logging
import os
import re
from dataclasses import fields
from pathlib import Path

import pytest

import paceline
from paceline import EngineArgs
from paceline.cli import Invocation
from paceline.cli.flags import parse_with_engine, parse_with_models
from paceline.cli.generate import GenerateOptions
from paceline.compat.options import HARMLESS, LACKING, SERVER_LACKING
from paceline.compat.scripts import FlexibleArgumentParser
from paceline.exceptions import ConfigError
from paceline.server.args import PER_MODEL, ServerArgs

CONFIG = """\
# A deployment
model: from-file
port: 9000
api-key: 0123
served_model_name:
  - a
  - b
enable-prefix-caching: false
enable-log-requests: true
revision:
hf-overrides: {rope_theta: 5, rope_scaling: {factor: 2}}
tensor-parallel-size: 1
"""


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in os.environ:
        if name.startswith(("VLLM_", "PACELINE_")):
            monkeypatch.delenv(name)


def read(*words, options=ServerArgs):
    return parse_with_engine(Invocation("paceline", "", list(map(str, words))), options)


def test_defaults():
    server, engine = read("m")
    assert (server, engine.model) == (ServerArgs(), "m")
    assert (server.host, server.port) == ("127.0.0.1", 8000)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("m --max-model-len 8K", "max_model_len", 8192),
        ("--max_model_len=-1 m", "max_model_len", -1),
        ("--model m --dtype half", "dtype", "float16"),
        ("m --gpu-memory-utilization .5", "gpu_memory_utilization", 0.5),
        ("m --revision 1234", "revision", "1234"),
        ("--no-enable_prefix_caching m", "enable_prefix_caching", False),
        ("m --enable-prefix-caching=false", "enable_prefix_caching", False),
        ("--trust-remote-code m", "trust_remote_code", True),
        (
            "m --served-model-name a_b c --served-model-name d",
            "served_model_name",
            ["a_b", "c", "d"],
        ),
        (
            'm --hf-overrides {"a_b":1} --hf-overrides.c.d_e 2',
            "hf_overrides",
            {"a_b": 1, "c": {"d_e": 2}},
        ),
        ("--hf_overrides.a=x --hf-overrides.b -1 m", "hf_overrides", {"a": "x", "b": -1}),
        ("m --tool-call-parser mistral --enable-auto-tool-choice", "tool_call_parser", "mistral"),
        ("m --tokenizer-mode mistral", "tokenizer_mode", "mistral"),
        ("m --structured-outputs-config.reasoning_parser qwen3", "reasoning_parser", "qwen3"),
        ('m --allowed-origins ["x","y"]', "allowed_origins", ["x", "y"]),
    ],
)
def test_spellings(line, name, value):
    server, engine = read(*line.split())
    assert engine.model == "m"
    assert (vars(server) | vars(engine))[name] == value


@pytest.mark.parametrize("nothing", ["", "null", "[]", "{}"])
def test_an_empty_json_flag_asks_for_nothing(nothing):
    assert not read("m", "--speculative-config", nothing)[1].speculates


@pytest.mark.parametrize("words", [["-5 plus 3 is"], ["--", "--port"], ["a=b"], [""]])
def test_a_prompt_is_never_taken_for_a_flag(words):
    options, _ = read("m", "--seed", 3, *words, options=GenerateOptions)
    assert (options.prompt, options.seed) == (words[-1], 3)


@pytest.mark.parametrize(
    ("line", "noted"),
    [
        ("--nnodes 1 m", "nnodes"),
        ("--enable-chunked-prefill m", "enable_chunked_prefill"),
        ("m --no-enable-extensible-kv-cache", "enable_extensible_kv_cache"),
        ("m -cc.mode=none -O3", "compilation_config"),
        ("--compilation-config 3 m", "compilation_config"),
        ("m --enable-server-load-tracking", "enable_server_load_tracking"),
    ],
)
def test_harmless_vllm_flags_get_a_note(line, noted, caplog):
    with caplog.at_level(logging.INFO, "paceline"):
        assert read(*line.split())[1].model == "m"
    assert f"{noted}=" in caplog.text and "has no effect" in caplog.text


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("m --nnodes 2", "nnodes=2 is not supported"),
        ("m --tool-call-parser hermez", "hermes"),
        ("m --tool-server demo", "tool_server"),
        ("m --structured-outputs-config.backend none", "guidance"),
        ("m -sc.method ngrem", "ngram"),
        ("m --middleware a.b", "middleware"),
        ("m --prot 1", "Did you mean 'port'"),
        ("m --port 70000", "--port"),
        ("m --api-key=", "--api-key is empty"),
        ("m --config /no/such.yaml", "Cannot read"),
    ],
)
def test_flags_that_are_refused(line, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(*line.split())


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "name a model"),
        ("m n", "'n' was not expected"),
        ("m --port x", "--port"),
        ("m --port.x 1", "not a JSON object"),
        ("m --hf-overrides {", "not a JSON object"),
        ("m --enforce-eager=maybe", "true or false"),
    ],
)
def test_malformed_lines_get_one_line(line, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        read(*line.split())
    (message,) = capsys.readouterr().err.splitlines()
    assert complaint in message


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_lies_under_the_flags(tmp_path, encoding, newline):
    path = tmp_path / "flags.yaml"
    path.write_text(CONFIG, encoding, newline=newline)
    server, engine = read("--config", path)
    assert (server.port, server.api_key, server.enable_log_requests) == (9000, ["0123"], True)
    assert (engine.model, engine.served_model_name) == ("from-file", ["a", "b"])
    assert (engine.enable_prefix_caching, engine.revision) == (False, None)
    server, engine = read("m", "--port=1", "--config", path, "--hf-overrides.rope_scaling.type=x")
    assert (server.port, engine.model) == (1, "m")
    assert engine.hf_overrides == {"rope_theta": 5, "rope_scaling": {"factor": 2, "type": "x"}}


@pytest.mark.parametrize(
    "text",
    ["port: [", "- port", "config: other.yaml", "port: 1\nport: 2", "api-key:", "api_key: []"],
)
def test_a_bad_config_file_is_named(tmp_path, text):
    path = tmp_path / "flags.yaml"
    path.write_text(text)
    with pytest.raises(ConfigError, match=r"flags\.yaml"):
        read("m", "--config", path)


def test_variables_stand_in_for_missing_flags(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "[1, 2]")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "0")
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "60")
    server, _ = read("m")
    assert (server.api_key, server.enable_dev_routes) == (["[1, 2]"], False)
    assert server.http_timeout_keep_alive == 60
    assert read("m", "--api-key", "a", "b")[0].api_key == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "mode", "sizes"),
    [
        ("--cudagraph-capture-sizes 4 1 2 m -O1", "PIECEWISE", (1, 2, 4)),
        ("m -cc.cudagraph_mode=full -cc.cudagraph_capture_sizes=[8]", "FULL", (8,)),
        ('m --compilation-config {"cudagraph_mode":"NONE"} -O3', "NONE", None),
        ('m -cc {"cudagraph_mode":"FULL_DECODE_ONLY","mode":3} -O 1', "FULL_DECODE_ONLY", None),
        ("m --cudagraph-capture-sizes=1,2 --optimization-level 0", "NONE", (1, 2)),
    ],
)
def test_graph_flags(line, mode, sizes):
    args = read(*line.split())[1]
    assert (args.model, args.graph_options.mode.name, args.graph_options.sizes) == (
        "m",
        mode,
        sizes,
    )


MODELS = """\
port: 9000
max-model-len: 512
gpu-memory-utilization: 0.8
models:
  - plain
  - &tuned
    model: own
    revision: 0123
    max_model_len: 1k
    gpu-memory-utilization: 0.3
    pinned: true
    lora-modules: [x=y]
  - {<<: *tuned, model: twin, pinned: false}
"""


def models_of(*words):
    return parse_with_models(Invocation("serve", "", [*map(str, words)]), ServerArgs, PER_MODEL)


def test_each_model_has_the_shared_options_and_its_own(tmp_path):
    (path := tmp_path / "models.yaml").write_text(MODELS)
    args, models, total = models_of("--config", path, "--max-num-seqs=4")
    assert (args.port, total) == (9000, 0.8)
    assert [
        (e.model, e.revision, e.max_model_len, e.max_num_seqs, e.gpu_memory_utilization, own.pinned)
        for own, e in models
    ] == [
        ("plain", None, 512, 4, None, False),
        ("own", "0123", 1000, 4, 0.3, True),
        ("twin", "0123", 1000, 4, 0.3, False),
    ]
    assert [list(own.lora_modules) for own, _ in models] == [[], ["x=y"], ["x=y"]]

    _, [(_, alone)], total = models_of("other", "--config", path)
    assert (alone.model, alone.gpu_memory_utilization, total) == ("other", 0.8, None)
    _, models, _ = models_of("a", '{"model": "b", "unload_after": 5}', "--models", "c")
    found = [(engine.model, own.unload_after) for own, engine in models]
    assert found == [("a", None), ("b", 5), ("c", None)]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["a", "--enable-lora", "true"], "'true' was not expected"),
        (["a", '{"model": "b", "port": 1}'], "--port is for the whole server"),
        (["a", '{"pinned": true}'], "not a JSON object like"),
        (["--port=1"], "name a model"),
    ],
)
def test_wrong_models_are_refused(words, complaint, capsys):
    with pytest.raises(SystemExit):
        models_of(*words)
    assert complaint in capsys.readouterr().err


REFUSED = {
    name
    for group in (*LACKING, *SERVER_LACKING)
    for name, values in group.options.items()
    if values is not HARMLESS
} - {option.name for option in fields(ServerArgs)}


def test_a_misspelling_is_not_led_to_a_refused_flag():
    for name in REFUSED:
        with pytest.raises(ConfigError, match="no option") as error:
            read("m", f"--{name}x=1")
        assert not REFUSED & set(re.findall(r"mean '(\w+)'", str(error.value)))


def test_no_message_names_a_refused_flag():
    named = set()
    for path in Path(paceline.__file__).parent.rglob("*.py"):
        if re.search(r'".*--[a-z]', text := path.read_text()):
            texts = (n.value for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Constant))
            flags = re.findall(r"--([a-z][a-z0-9-]+)", " ".join(map(str, texts)))
            named |= {flag.replace("-", "_") for flag in flags}
    assert "api_key" in named and not named & REFUSED


def test_choices_of_kernels_and_loaders_get_a_note(caplog):
    caplog.set_level(logging.INFO, "paceline")
    flags = "--moe-backend triton --load-format fastsafetensors --attention-backend flashinfer_mla"
    flags += " --no-enable-flashinfer-autotune -ac.use_trtllm_attention=1 -sc.moe_backend=triton"
    assert read("m", *flags.split())[1] == EngineArgs("m")
    for name in "moe_backend='triton'", "load_format", "attention_backend", "config.moe_backend":
        assert name in caplog.text
    assert read("m", "--tokens-only")[1].skip_tokenizer_init


def test_a_scripts_own_parser():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--my_flag")
    parser.set_defaults(model="m")
    assert EngineArgs.from_cli_args(parser.parse_args([])) == EngineArgs("m")
    line = "--max_model_len 8K -tp 2 --hf-overrides.a.b 1 --my_flag a_b --no-enable-prefix-caching"
    args = parser.parse_args([*line.split(), "--async-scheduling", "--served-model-name", "a", "b"])
    assert args.my_flag == "a_b"
    assert EngineArgs.from_cli_args(args) == EngineArgs(
        "m",
        max_model_len=8192,
        tensor_parallel_size=2,
        hf_overrides={"a": {"b": 1}},
        enable_prefix_caching=False,
        served_model_name=["a", "b"],
    )
    with pytest.raises(ConfigError, match="cpu_offload_gb=4 is not supported"):
        EngineArgs.from_cli_args(parser.parse_args(["--cpu-offload-gb", "4"]))
