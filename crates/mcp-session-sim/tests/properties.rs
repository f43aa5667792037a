//! The byte-level properties, on seeded edits of the fuzzers' corpus and on generated values.

use std::fs;
use std::path::Path;

use mcp_session_sim::properties;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

const FUZZ: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fuzz");

fn holds<S: Strategy>(cases: u32, inputs: S, property: impl Fn(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let test = |input| {
        property(input);
        Ok(())
    };
    TestRunner::new(config).run(&inputs, test).unwrap();
}

fn dictionary() -> Vec<Vec<u8>> {
    let text = fs::read_to_string(Path::new(FUZZ).join("mcp.dict")).unwrap();
    // With `\x` as `\u00`, an entry is a JSON string whose characters are its bytes.
    let entries = text
        .lines()
        .filter_map(|line| serde_json::from_str::<String>(&line.replace(r"\x", r"\u00")).ok());
    entries
        .map(|entry| entry.chars().map(|byte| byte as u8).collect())
        .collect()
}

/// Tries each file of a target's corpus as it is, then with a few parts replaced.
fn holds_near_corpus(target: &str, cases: u32, property: fn(&[u8])) {
    let mut paths: Vec<_> = fs::read_dir(Path::new(FUZZ).join("corpus").join(target))
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    paths.sort();
    let corpus: Vec<_> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    corpus.iter().for_each(|input| property(input));
    let insert = prop_oneof![
        select(dictionary()),
        prop::collection::vec(any::<u8>(), 0..2)
    ];
    let edits = prop::collection::vec((any::<Index>(), 0..4_usize, insert), 1..4);
    holds(cases, (select(corpus), edits), |(mut input, edits)| {
        for (at, len, insert) in edits {
            let start = at.index(input.len() + 1);
            input.splice(start..input.len().min(start + len), insert);
        }
        property(&input);
    });
}

#[test]
fn requests_are_framed_as_ureq_proto_frames_them() {
    holds_near_corpus("framing", 3000, properties::framing);
}

#[test]
fn the_envelope_agrees_with_serde_json_on_damaged_text() {
    holds_near_corpus("envelope", 5000, properties::envelope);
}

#[test]
fn the_envelope_agrees_with_serde_json_on_any_mix_of_members() {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i64>().prop_map(Value::from),
        texts().prop_map(Value::from)
    ];
    let value = leaf.prop_recursive(3, 8, 3, |inner| {
        let key = prop_oneof![
            select(vec!["_meta", "name", "arguments"]).prop_map(String::from),
            texts()
        ];
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((key, inner), 0..3).prop_map(Value::from_iter),
        ]
    });
    let members = prop::collection::vec(
        (
            select(vec!["id", "method", "params", "result", "error"]),
            value,
        ),
        0..4,
    );
    holds(2000, members, |members| {
        let message = Value::from_iter(members.into_iter().chain([("jsonrpc", json!("2.0"))]));
        properties::envelope(message.to_string().as_bytes());
        properties::envelope(format!("{:#}", json!([message])).as_bytes());
    });
}

#[test]
fn oauth_flows_end_and_keep_their_secrets_whatever_the_servers_say() {
    holds_near_corpus("oauth", 1500, properties::oauth);
}

#[test]
fn event_streams_are_read_as_the_standard_says() {
    holds_near_corpus("sse", 1500, properties::sse);
}

#[test]
fn the_first_carrier_names_the_session_and_ids_survive_a_round_trip() {
    holds_near_corpus("resolution", 2000, properties::resolution);
}

#[test]
fn stored_bytes_restore_a_working_session_or_leave_nothing() {
    holds_near_corpus("snapshot", 1500, properties::snapshot);
}

#[test]
fn the_server_answers_any_bytes_well_and_frees_everything() {
    holds_near_corpus("server", 400, properties::server);
}

#[test]
fn a_pipe_answers_any_bytes_with_whole_lines() {
    holds_near_corpus("pipe", 500, properties::pipe);
}

#[test]
fn the_client_finishes_every_call_whatever_it_is_sent() {
    holds_near_corpus("client", 1000, properties::client);
}

#[test]
fn the_schedules_in_the_corpus_keep_every_promise() {
    holds_near_corpus("schedule", 100, properties::schedule);
}

fn texts() -> impl Strategy<Value = String> {
    let breakers = [
        "\n",
        "\r",
        "\r\n\r\n",
        "\n\ndata: x",
        "\nid: 1",
        "\"",
        "\\",
        "\0",
        "\u{85}",
        "\u{2028}",
    ];
    let part = prop_oneof![
        select(breakers.to_vec()).prop_map(String::from),
        any::<char>().prop_map(String::from)
    ];
    prop::collection::vec(part, 0..12).prop_map(|parts| parts.concat())
}

#[test]
fn no_text_breaks_out_of_a_header_or_an_event() {
    holds(300, texts(), |text| {
        properties::text_stays_text(&format!("<{text}>"))
    });
}
