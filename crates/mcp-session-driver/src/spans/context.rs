//! Carries OpenTelemetry's context in `_meta`, in the W3C formats that the specification requires there.

use std::collections::HashMap;

#[cfg(feature = "client")]
use mcp_session_core::client::Request;
use opentelemetry::Context;
use opentelemetry::propagation::{TextMapCompositePropagator, TextMapPropagator};
use opentelemetry_sdk::propagation::{BaggagePropagator, TraceContextPropagator};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The W3C's limit for baggage, which is the largest of the three values.
const LONGEST_VALUE: usize = 8192;

fn propagator() -> impl TextMapPropagator {
    TextMapCompositePropagator::new(vec![
        Box::new(TraceContextPropagator::new()),
        Box::new(BaggagePropagator::new()),
    ])
}

/// Makes the caller's span the parent of `span`, if there is one. `meta` gives a member of `_meta`.
pub(super) fn adopt(span: &Span, meta: impl Fn(&str) -> Option<String>) {
    let propagator = propagator();
    let mut carrier = HashMap::new();
    for key in propagator.fields() {
        if let Some(value) = meta(key)
            && value.len() <= LONGEST_VALUE
        {
            carrier.insert(key.to_owned(), value);
        }
    }
    if carrier.contains_key("traceparent") {
        // This fails only where the subscriber has no OpenTelemetry layer.
        let _ = span.set_parent(propagator.extract_with_context(&Context::new(), &carrier));
    }
}

/// Names `span` in `request` as the parent of the server's span. A context that the request already has
/// stays part of the same trace.
#[cfg(feature = "client")]
pub(super) fn pass_on(span: &Span, mut request: Request) -> Request {
    use opentelemetry::trace::TraceContextExt;

    if !Span::current().context().span().span_context().is_valid() {
        adopt(span, |key| request.meta(key));
    }
    let mut carrier = HashMap::new();
    propagator().inject_context(&span.context(), &mut carrier);
    for (key, value) in carrier {
        if !value.is_empty() {
            request.set_meta(&key, &value);
        }
    }
    request
}
