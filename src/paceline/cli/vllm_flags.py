"""The flags of vLLM's server that paceline lacks. `config.vllm_options` has the engine's."""

from collections.abc import Iterable
from typing import Any

from paceline.config.vllm_options import EMPTY, HARMLESS, LACKING, OFF, Lacking, settle_option

SHORT_FLAGS = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-O": "optimization_level",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}

_SERVER_LACKING = (
    Lacking(
        "paceline always does this",
        {
            "enable_scale_out": HARMLESS,
            "enable_server_load_tracking": HARMLESS,
            "enable_request_id_headers": HARMLESS,
            "log_error_stack": HARMLESS,
        },
    ),
    Lacking(
        "paceline runs one HTTP process, which starts its own engines",
        {"api_server_count": (1,), "headless": OFF, "disable_frontend_multiprocessing": HARMLESS},
    ),
    Lacking("use --skip-tokenizer-init to serve tokens alone", {"tokens_only": OFF}),
    Lacking("--max-num-queued-reqs bounds the queue", {"max_num_queued_tokens": ()}),
    Lacking(
        "paceline has only its own tool parsers, and runs no tools itself",
        {"tool_parser_plugin": EMPTY, "tool_server": ()},
    ),
    Lacking(
        "replies have the role 'assistant', and templates are given each message's text",
        {"response_role": ("assistant",), "chat_template_content_format": ("auto", "string")},
    ),
    Lacking(
        "paceline's HTTP layer has no such setting",
        {
            "middleware": EMPTY,
            "enable_ssl_refresh": OFF,
            "ssl_ciphers": (),
            "enable_tokenizer_info_endpoint": OFF,
            "enable_log_outputs": OFF,
            "log_config_file": (),
            "enable_offline_docs": HARMLESS,
            "disable_access_log_for_endpoints": HARMLESS,
            "show_hidden_metrics_for_version": HARMLESS,
            "h11_max_incomplete_event_size": HARMLESS,
            "h11_max_header_count": HARMLESS,
        },
    ),
)


def settle_flag(name: str, value: Any, our_flags: Iterable[str]) -> None:
    """Accept, with a note, a flag that we do not have, or raise ConfigError."""
    settle_option(name, value, our_flags, (*_SERVER_LACKING, *LACKING))
