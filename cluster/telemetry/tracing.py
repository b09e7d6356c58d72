"""OpenTelemetry spans. They are made when a request has ended, and sent from a thread."""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from cluster.telemetry.summary import Summary, traceparent

_STANDARD = {
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class Tracer:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": "warmfront"})
        self._provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("warmfront")

    def record(self, summary: Summary) -> str:
        """Returns the trace's id. Each phase's whole time is one child, and they lie end to end."""
        caller = TraceContextTextMapPropagator().extract({"traceparent": traceparent.get()})
        attributes = {
            _STANDARD.get(name, f"warmfront.{name}"): value
            for name, value in summary.fields().items()
            if value not in (None, "")
        }
        at = int(1e9 * summary.started_at)
        span = self._tracer.start_span(
            "request", caller, SpanKind.SERVER, attributes, start_time=at
        )
        for phase, seconds in summary.phases().items():
            if seconds:
                child = self._tracer.start_span(phase, set_span_in_context(span), start_time=at)
                child.end(at := at + int(1e9 * seconds))
        if summary.outcome == "failed":
            span.set_status(StatusCode.ERROR)
        span.end(at)
        return f"{span.get_span_context().trace_id:032x}"

    def close(self) -> None:
        """Blocks while it sends what is left."""
        self._provider.shutdown()
