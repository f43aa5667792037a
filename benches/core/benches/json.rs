//! Each hand-written part of the core's JSON beside serde_json: `cargo bench -p core-benches --bench json`.
//! A part stays only while it is at least a tenth quicker.

#![allow(missing_docs, reason = "criterion's macros make public items")]

use std::collections::BTreeMap;
use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use mcp_session_core::jsonrpc::Payload;
use mcp_session_core::server::Notification;
use mcp_session_core::{Json, LogLevel};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use testkit::rpc;

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    params: &'a RawValue,
}

#[derive(Deserialize)]
struct Params<'a> {
    #[serde(borrow)]
    arguments: &'a RawValue,
}

#[derive(Deserialize)]
struct Echo {
    text: String,
}

fn compare<A, B>(
    criterion: &mut Criterion,
    name: &str,
    ours: impl Fn() -> A,
    theirs: impl Fn() -> B,
) {
    let mut group = criterion.benchmark_group(name);
    group.bench_function("ours", |bencher| bencher.iter(&ours));
    group.bench_function("serde_json", |bencher| bencher.iter(&theirs));
}

fn parts(criterion: &mut Criterion) {
    for bytes in [32, 64 << 10] {
        let text = "Zwölf \"Boxkämpfer\" jagen Eva.\n".repeat(bytes / 32);

        let message = rpc::echo(1, &text).to_string();
        compare(
            criterion,
            &format!("scan {bytes}"),
            || Payload::parse(black_box(message.as_str()), 128, 1).unwrap(),
            || {
                let request: Request<'_> = serde_json::from_str(black_box(&message)).unwrap();
                let params: Params<'_> = serde_json::from_str(request.params.get()).unwrap();
                params.arguments
            },
        );

        let arguments = json!({ "text": text }).to_string();
        let json = Json::new(&arguments).unwrap();
        compare(
            criterion,
            &format!("decode {bytes}"),
            || black_box(json).parse::<Echo>().unwrap().text,
            || {
                serde_json::from_str::<Echo>(black_box(&arguments))
                    .unwrap()
                    .text
            },
        );

        // A logger's name goes through our string writer, and a log's data through our encoder.
        let write = |logger: &str, data: &str| {
            let mut buffer = Vec::with_capacity(2 * bytes + 128);
            Notification::log(&mut buffer, LogLevel::Info, Some(logger), data).unwrap();
            buffer
        };
        let write_by_serde_json = || {
            let mut buffer = Vec::with_capacity(2 * bytes + 128);
            let params = BTreeMap::from([("level", "info"), ("data", &text), ("logger", "")]);
            serde_json::to_writer(&mut buffer, &params).unwrap();
            buffer
        };
        compare(
            criterion,
            &format!("write {bytes}"),
            || write(&text, ""),
            write_by_serde_json,
        );
        compare(
            criterion,
            &format!("encode {bytes}"),
            || write("", &text),
            write_by_serde_json,
        );
    }
}

criterion_group!(benches, parts);
criterion_main!(benches);
