//! Carries OpenTelemetry's context in `_meta`, in the W3C formats that the specification requires there.

use std::collections::HashMap;

use mcp_session_core::server::Call;
use opentelemetry::Context;
use opentelemetry::propagation::{TextMapCompositePropagator, TextMapPropagator};
use opentelemetry_sdk::propagation::{BaggagePropagator, TraceContextPropagator};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::meta_text;

/// The W3C's limit for baggage, which is the largest of the three values.
const LONGEST_VALUE: usize = 8192;

fn propagator() -> impl TextMapPropagator {
    TextMapCompositePropagator::new(vec![
        Box::new(TraceContextPropagator::new()),
        Box::new(BaggagePropagator::new()),
    ])
}

/// Makes the caller's span the parent of `span`, if the call names one.
pub(super) fn adopt(span: &Span, call: &Call) {
    let propagator = propagator();
    let mut carrier = HashMap::new();
    for key in propagator.fields() {
        if let Some(value) = meta_text(call.meta(), key)
            && value.len() <= LONGEST_VALUE
        {
            carrier.insert(key.to_owned(), value.into_owned());
        }
    }
    if carrier.contains_key("traceparent") {
        // This fails only where the subscriber has no OpenTelemetry layer.
        let _ = span.set_parent(propagator.extract_with_context(&Context::new(), &carrier));
    }
}
