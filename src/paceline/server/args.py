"""The server's own options. The command line's flags are made from them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from paceline import checks
from paceline.config import EngineArgs
from paceline.exceptions import ConfigError
from paceline.text.reply import TOOL_PARSERS
from paceline.version import __version__


def option(
    default: Any, help: str, *, also: tuple[str, ...] = (), env: tuple[str, ...] = ()
) -> Any:
    """A field that becomes a flag, `also` spelled in these ways, or else read from `env`."""
    return field(default=default, metadata={"help": help, "also": also, "env": env})


@dataclass(kw_only=True)
class ServiceArgs:
    """How requests are answered, whether they come over HTTP or from a batch file."""

    default_chat_template_kwargs: Mapping[str, Any] | None = option(
        None, "Variables for the chat template. A request's own take precedence."
    )
    trust_request_chat_template: bool = option(False, "Let requests bring their own template.")
    tool_call_parser: str | None = option(
        None,
        "How the model writes tool calls: a format's name, such as hermes, or none. "
        "Default: what its chat template shows.",
    )
    enable_auto_tool_choice: bool = option(True, "Let the model choose whether to call a tool.")
    exclude_tools_when_tool_choice_none: bool = option(
        False, "Leave the tools out of the prompt when none may be called."
    )
    enable_prompt_tokens_details: bool = option(False, "Report cached prompt tokens in `usage`.")
    enable_force_include_usage: bool = option(False, "Put `usage` on every streamed chunk.")
    return_tokens_as_token_ids: bool = option(False, "Name tokens 'token_id:N' in logprobs.")
    fingerprint_mode: Literal["full", "hash", "custom", "none"] = option(
        "full", "A reply's system_fingerprint: the version and a hash of the options, or another."
    )
    fingerprint_value: str | None = option(None, "The fingerprint, if its mode is custom.")
    enable_log_requests: bool = option(False, "Log each request's id, settings and prompt.")
    max_log_len: int = option(1000, "Most characters of a prompt in that log. 0 leaves it out.")
    lora_modules: Sequence[str] = option(
        (), "LoRA adapters to offer as models, each as name=path. Needs --enable-lora."
    )

    def __post_init__(self) -> None:
        with checks.of_options():
            checks.integer("max_log_len", self.max_log_len, 0, 2**31 - 1)
            if self.tool_call_parser:
                checks.choice("tool_call_parser", self.tool_call_parser, (*TOOL_PARSERS, "none"))
        if (self.fingerprint_mode == "custom") != (self.fingerprint_value is not None):
            raise ConfigError("--fingerprint-mode custom and --fingerprint-value go together.")

    def fingerprint(self, engine: EngineArgs) -> str | None:
        """Servers of one release with the same engine options have the same, whatever the seed."""
        if self.fingerprint_mode in ("custom", "none"):
            return self.fingerprint_value
        digest = hashlib.sha256(ascii(vars(engine) | {"seed": None}).encode()).hexdigest()
        return f"paceline-{__version__}-{digest[:8]}"

    def adapter_paths(self, engine: EngineArgs) -> dict[str, str]:
        """`lora_modules`, by name."""
        paths = dict(map(_name_and_path, self.lora_modules))
        if paths and not engine.enable_lora:
            raise ConfigError("--lora-modules needs --enable-lora.")
        taken = paths.keys() & set(served_names(engine))
        if taken or len(paths) < len(self.lora_modules):
            raise ConfigError("Each of --lora-modules needs a name that no other model has.")
        return paths


def served_names(engine: EngineArgs) -> list[str]:
    return engine.served_model_name or [engine.model]


def _name_and_path(module: str) -> tuple[str, str]:
    name, _, path = module.partition("=")
    if module.lstrip().startswith("{"):
        try:
            entry = json.loads(module)
            name, path = entry["name"], entry["path"]
        except (ValueError, KeyError):
            name = ""
    if not all(part and isinstance(part, str) for part in (name, path)):
        raise ConfigError(
            f"--lora-modules takes name=path, or JSON with a name and a path, not {module!r}."
        )
    return name, path


@dataclass(kw_only=True)
class ServerArgs(ServiceArgs):
    models: Sequence[str] = option(
        (), "More models, each as a name, or as JSON with a model and options of its own."
    )
    pinned: bool = option(False, "Among several models, load this one first and never unload it.")
    unload_after: float | None = option(
        None, "Load a model on first use, and unload it after so many idle seconds. Default: never."
    )
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 is every interface.")
    port: int = option(8000, "The port to listen on. 0 picks a free one.")
    uds: str | None = option(None, "Listen on this Unix socket, in place of a host and port.")
    api_key: Sequence[str] = option(
        (),
        "Keys that clients must present. Each has its own stored responses and cached prefixes.",
        env=("PACELINE_API_KEY", "VLLM_API_KEY"),
    )
    max_num_queued_reqs: int = option(
        8192, "Answer 503 while this many sequences are running or waiting."
    )
    root_path: str = option(
        "", "The path prefix under which a proxy publishes the server. Requests may keep it."
    )
    ssl_certfile: str | None = option(None, "Serve HTTPS with this certificate (PEM).")
    ssl_keyfile: str | None = option(None, "The certificate's private key (PEM).")
    ssl_ca_certs: str | None = option(None, "The authorities that sign clients' certificates.")
    ssl_cert_reqs: Literal[0, 1, 2] = option(0, "Client certificates: none, optional or required.")
    allowed_origins: Sequence[str] = option(
        (),
        "Origins that browsers may call from, or *. Default: with no key, only this machine's "
        "and the server's own page; with a key, any origin.",
    )
    allowed_methods: Sequence[str] = option(("*",), "Methods that browsers may use (CORS).")
    allowed_headers: Sequence[str] = option(("*",), "Headers that browsers may send (CORS).")
    allow_credentials: bool = option(False, "Let browsers send cookies (CORS).")
    http_timeout_keep_alive: int = option(
        5, "Seconds that an idle connection stays open.", env=("VLLM_HTTP_TIMEOUT_KEEP_ALIVE",)
    )
    http_timeout_client: float = option(
        60.0, "Seconds that a client may stop sending its request or reading its reply."
    )
    shutdown_timeout: int = option(25, "Seconds that open requests get to finish on shutdown.")
    enable_responses_store: bool = option(
        True,
        "Keep recent /v1/responses results in memory, for later requests to refer to.",
        env=("VLLM_ENABLE_RESPONSES_API_STORE",),
    )
    allow_runtime_lora_updating: bool = option(
        False,
        "Let clients load and unload adapters, from any folder that the server can read.",
        env=("VLLM_ALLOW_RUNTIME_LORA_UPDATING",),
    )
    enable_dev_routes: bool = option(
        False,
        "Serve the routes that control the engine: sleep, pause, the prefix cache and weights.",
        env=("VLLM_SERVER_DEV_MODE",),
    )
    disable_page: bool = option(False, "Do not serve the page at /.")
    disable_fastapi_docs: bool = option(False, "Do not serve /openapi.json.")
    disable_uvicorn_access_log: bool = option(False, "Do not log a line for each HTTP request.")
    disable_access_log_for_endpoints: str = option(
        "", "Paths to leave out of that log, with commas between, as in /health,/metrics."
    )
    log_config_file: str | None = option(
        None,
        "A JSON file for Python's logging.config.dictConfig.",
        env=("VLLM_LOGGING_CONFIG_PATH",),
    )
    otlp_traces_endpoint: str | None = option(
        None,
        "Send a trace of each request to this OpenTelemetry collector. Needs the extra `otel`.",
    )
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug"] = option(
        "info", "How much the HTTP layer logs."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unload_after is not None and not self.unload_after > 0:
            raise ConfigError("--unload-after must be more than 0.")
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"--port must be from 0 to 65535, not {self.port}.")
        if not all(key.strip() for key in self.api_key):
            raise ConfigError("--api-key is empty. Give a key, or omit the flag to serve openly.")
        if self.max_num_queued_reqs < 1:
            raise ConfigError("--max-num-queued-reqs must be at least 1.")
        if (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs) and not self.ssl_certfile:
            raise ConfigError("The other --ssl flags need --ssl-certfile.")
        if not self.http_timeout_client > 0:
            raise ConfigError("--http-timeout-client must be more than 0.")
        self.root_path = f"/{self.root_path.strip('/')}".rstrip("/")
        if min(self.shutdown_timeout, self.http_timeout_keep_alive) < 0:
            raise ConfigError("--shutdown-timeout and --http-timeout-keep-alive must be 0 or more.")


# Beside the engine's options, those that each of several models may have its own value of.
PER_MODEL = (
    *(one.name for one in fields(ServiceArgs)),
    "pinned",
    "unload_after",
    "max_num_queued_reqs",
)
