"""OpenTelemetry traces, with vLLM's span and attributes. It is imported only to send them.

A span is made when its request ends, from the times that the front end keeps anyway, and a thread
of the SDK's sends it. It holds no text of a prompt, a reply or an error.
"""

import os
import threading
import time
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from paceline import checks
from paceline.requests.stream import OutputStream
from paceline.server.errors import ApiError
from paceline.server.generation import Generation
from paceline.version import __version__

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_FLUSH_S = 3.0  # a collector that is down may hold up the server's exit for so long


class Tracer:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create()  # from OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "paceline"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("paceline", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def record(
        self,
        generation: Generation,
        request_id: str,
        model_name: str,
        headers: Mapping[str, str],
        failure: ApiError | None,
    ) -> None:
        """A span for each prompt of a closed generation, or one for a search or another task."""
        parent = self._propagator.extract(headers)
        now, end = time.monotonic(), time.time_ns()
        whole = now - generation.opened_at
        streams = [one for one in generation.streams if isinstance(one, OutputStream)]
        for measured in [_measure(generation, one, now) for one in streams] or [{}]:
            attributes = {
                "gen_ai.request.id": request_id,
                "gen_ai.response.model": model_name,
                "gen_ai.latency.e2e": whole,
                **measured,
            }
            span = self._tracer.start_span(
                "llm_request",
                parent,
                SpanKind.SERVER,
                attributes,
                start_time=end - int(whole * 1e9),
            )
            if failure is not None:
                span.set_attribute("error.type", str(failure.status))
                span.set_status(StatusCode.ERROR)
            span.end(end)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_S)


def _measure(generation: Generation, stream: OutputStream, now: float) -> dict[str, Any]:
    params, times = generation.params, stream.metrics
    measured: dict[str, Any] = {
        "gen_ai.request.n": params.n,
        "gen_ai.request.temperature": params.temperature,
        "gen_ai.request.top_p": params.top_p,
        "gen_ai.usage.prompt_tokens": len(stream.prompt_token_ids),
        "gen_ai.usage.completion_tokens": times.num_generation_tokens,
        "gen_ai.response.finish_reasons": stream.finish_reasons,
        "gen_ai.latency.time_in_queue": (times.scheduled_ts or now) - times.queued_ts,
    }
    if params.max_tokens is not None:
        measured["gen_ai.request.max_tokens"] = params.max_tokens
    if first := times.first_token_ts:
        last = max(first, times.last_token_ts)
        measured |= {
            "gen_ai.latency.time_to_first_token": times.first_token_latency,
            "gen_ai.latency.time_in_model_prefill": first - times.scheduled_ts,
            "gen_ai.latency.time_in_model_decode": last - first,
            "gen_ai.latency.time_in_model_inference": last - times.scheduled_ts,
        }
    return measured


def _exporter(endpoint: str) -> SpanExporter:
    variable = next(filter(os.getenv, _PROTOCOL_VARIABLES), _PROTOCOL_VARIABLES[0])
    with checks.of_options():
        protocol = checks.choice(variable, os.getenv(variable) or "grpc", ("grpc", "http/protobuf"))
    package = f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}.trace_exporter"
    # gRPC's exporter would want TLS of grpc:// and of a bare host, which vLLM's scripts give.
    is_plain = protocol == "grpc" and endpoint.partition("://")[0] not in ("https", "grpcs")
    options = {"insecure": True} if is_plain else {}
    exporter: SpanExporter = import_module(package).OTLPSpanExporter(endpoint, **options)
    return exporter
