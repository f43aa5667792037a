//! The wire trace, spans and statistics. They are a binary of their own, because they set the process's
//! subscriber.

mod serve;
mod spans;
mod statistics;
#[allow(dead_code, reason = "the program's own tests use the rest")]
#[path = "../program/support.rs"]
mod support;
mod wire;

use std::io;
use std::sync::{LazyLock, Mutex};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use testkit::Site;
use tracing_subscriber::prelude::*;

use self::support::Remote;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// Its first use sets the subscriber, which keeps every log and exports every span.
static EXPORTER: LazyLock<InMemorySpanExporter> = LazyLock::new(|| {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone());
    let tracer = provider.build().tracer("tests");
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(|| LogWriter))
        .with(tracing_opentelemetry::layer().with_tracer(tracer))
        .init();
    exporter
});

struct LogWriter;

impl io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// All that this process has logged, in every test.
fn log() -> String {
    String::from_utf8(LOG.lock().unwrap().clone()).unwrap()
}

/// Starts a server once the subscriber is set.
fn observe(start: impl FnOnce() -> Remote) -> (Remote, Site) {
    LazyLock::force(&EXPORTER);
    let remote = start();
    let address = remote.url.split('/').nth(2).unwrap();
    let site = Site(address.parse().unwrap());
    (remote, site)
}
