"""Flags that need a server of their own. The weights are random, so constraints do the writing."""

import json
import ssl

import httpx
import pytest

from tests.server.launch import HELLO, TOY_FLAGS, run, serving
from tests.support.models import write_tiny_model
from tests.text.test_mistral import write_tekken

CHAT = "/v1/chat/completions"
ON = {"type": "object", "properties": {"on": {"const": True}}, "required": ["on"]}
SWITCH = {"name": "switch", "parameters": ON | {"additionalProperties": False}}
CALLING = {"tools": [{"type": "function", "function": SWITCH}], "tool_choice": "required"}
CALLING |= {"parallel_tool_calls": False, "max_tokens": 200}


def the_call(reply):
    (choice,) = reply["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert json.loads(call["function"]["arguments"]) == {"on": True}
    return call


def test_mistrals_tokenizer_whose_markers_are_special_tokens(tmp_path):
    write_tekken(tmp_path, "v13")
    write_tiny_model(tmp_path, "llama", vocab_size=9000)
    with serving(tmp_path, tmp_path, "--tokenizer-mode=mistral", "--enable-log-requests") as server:
        reply = server.chat(thinking_token_budget=2, **CALLING)
        call = the_call(reply)
        assert len(call["id"]) == 9
        result = {"role": "tool", "tool_call_id": call["id"], "content": "On"}
        history = [*HELLO, reply["choices"][0]["message"], result]
        tokens = server.post("/tokenize", messages=history)["tokens"]
        text = server.post("/detokenize", tokens=tokens)["prompt"]
        assert '[TOOL_CALLS]switch[ARGS]{"on": true}</s>[TOOL_RESULTS]On' in text

        (think,) = server.tokens("[THINK]")
        fields = {"logit_bias": {think: 100}, "repetition_penalty": 1000, "max_tokens": 40}
        fields |= {"thinking_token_budget": 3, "structured_outputs": {"choice": ["Yes"]}}
        message = server.chat(**fields)["choices"][0]["message"]
        assert message["reasoning"] and message["content"] == "Yes"


def test_a_backend_without_structural_tags_and_no_auto_choice(smollm, tmp_path):
    flags = ["--structured-outputs-config", '{"backend": "outlines"}', "--tool-call-parser=hermes"]
    with serving(tmp_path, smollm, *TOY_FLAGS, *flags, "--no-enable-auto-tool-choice") as server:
        the_call(server.chat(**CALLING))
        error = server.refusal(CHAT, messages=HELLO, tools=CALLING["tools"])
        assert "--no-enable-auto-tool-choice" in error["message"]


def test_a_batch_file_may_call_tools(smollm, tmp_path):
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"messages": HELLO, **CALLING}
    requests.write_text(json.dumps({"custom_id": 1, "url": CHAT, "body": body}))
    flags = ["--tool-call-parser=qwen3_coder", "-i", requests, "-o", results]
    assert run("run-batch", smollm, *TOY_FLAGS, *flags).returncode == 0
    the_call(json.loads(results.read_text())["response"]["body"])


def test_https_with_client_certificates(smollm, certificate, tmp_path):
    cert, key = certificate
    flags = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert]
    with serving(tmp_path, smollm, *TOY_FLAGS, *flags, "--ssl-cert-reqs=2") as server:
        context = ssl.create_default_context(cafile=cert)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/health", verify=context, trust_env=False)
        context.load_cert_chain(cert, key)
        assert httpx.get(f"{server.url}/health", verify=context, trust_env=False).status_code == 200
