import json
import shutil
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tests.server.launch import TOY_FLAGS, serving

TIGHT_CONFIG = """\
served-model-name: [tight, alias]
block_size: 16
num-gpu-blocks-override: 32
max-model-len: -1
max-num-batched-tokens: 32
max-num-queued-reqs: 24
scheduling-policy: priority
logprobs-mode: processed_logprobs
enable-prompt-tokens-details: true
enable-log-requests: true
trust-request-chat-template: true
allowed-origins: ["https://app.example"]
api-key: [s3cret, other]
"""


@pytest.fixture(scope="package")
def server(smollm, tmp_path_factory):
    """The real model, with no flags."""
    with serving(tmp_path_factory.mktemp("server"), smollm) as server:
        yield server


@pytest.fixture(scope="package")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def tight(smollm, tmp_path_factory):
    """The same weights in another layout, with two keys, 512 tokens of cache and tiny steps."""
    folder = tmp_path_factory.mktemp("tight")
    _write_other_layout(smollm, folder)
    (folder / "flags.yaml").write_text(TIGHT_CONFIG)
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    with serving(
        folder, folder, "--config", folder / "flags.yaml", env=env, key="s3cret"
    ) as server:
        yield server


@pytest.fixture(scope="package")
def toy(smollm, tmp_path_factory):
    flags = [*TOY_FLAGS, "--max-model-len=96", "--logprobs-mode=processed_logits"]
    flags += ["--override-generation-config", '{"max_new_tokens": 3}']
    flags += ["--enable-dev-routes", "--scheduling-policy=priority"]
    flags += ["--tool-call-parser=hermes", "--reasoning-parser=qwen3", "--enable-auto-tool-choice"]
    env = {"VLLM_API_KEY": "toy"}
    with serving(tmp_path_factory.mktemp("toy"), smollm, *flags, env=env, key="toy") as server:
        yield server


@pytest.fixture(scope="package")
def agent(smollm, tmp_path_factory):
    """The real model with a template for tools and reasoning, from which the parsers are chosen."""
    flags = ["--chat-template", Path(__file__).with_name("agent.jinja"), "--enable-log-requests"]
    flags += ["--served-model-name=agent", "--override-generation-config.temperature=0"]
    flags += ["--trust-request-chat-template"]
    flags += ["--exclude-tools-when-tool-choice-none", "--max-model-len=768"]
    with serving(tmp_path_factory.mktemp("agent"), smollm, *flags) as server:
        yield server


@pytest.fixture(scope="package")
def agent_openai(agent):
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def agent_anthropic(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def certificate(tmp_path_factory):
    """The paths of a self-signed certificate for 127.0.0.1, and of its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    folder = tmp_path_factory.mktemp("certificate")
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True)
    return cert, key


def _write_other_layout(model, folder):
    """As transformers 5 writes it, and with a tokenizer that adds the template's own BOS."""

    def read(name):
        return json.loads(Path(hf_hub_download(model, name)).read_text())

    config, text_config = read("config.json"), read("tokenizer_config.json")
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    del config["rope_scaling"]
    config["eos_token_id"], text_config["eos_token"] = 0, "<|endoftext|>"
    (folder / "chat_template.jinja").write_text(text_config.pop("chat_template"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(text_config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 2]}))
    (folder / "model.safetensors").symlink_to(hf_hub_download(model, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
