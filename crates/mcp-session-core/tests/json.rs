//! Our JSON scanner and string decoder, against serde_json.

use std::collections::BTreeMap;

use mcp_session_core::Json;
use mcp_session_core::jsonrpc::{Malformed, Payload};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde::Deserialize;
use serde_json::Value;

const VALID: &[&str] = &[
    "a",
    "plain text, ",
    "é",
    "𝄞",
    r"\\",
    r"\\\\",
    r#"\""#,
    r"\n",
    r"\t\r",
    r"\/",
    r"\b\f",
    r"\u00e9",
    r"\u0000",
    r"\uD834\uDD1E",
    "n",
    "u",
    "\u{7f}",
];
const DOUBTFUL: &[&str] = &[
    "\\",
    "\"",
    "\n",
    "\0",
    r"\x",
    r"\é",
    r"\u12",
    r"\u12g4",
    r"\ud834",
    r"\udd1e",
    r"\ud834\u0041",
];
const TOKENS: &[&str] = &[
    "{", "}", "[", "]", ",", ":", " ", "\n", r#""k""#, r#""k":"#, "0", "1", "-", "+", ".", "e",
    "E", "true", "nul", "l", "false", "[]", "{}", "\u{c}",
];

/// Long enough that escapes and runs of backslashes fall on every side of a block's edge.
fn contents(doubtful: u32) -> impl Strategy<Value = String> {
    prop::collection::vec(
        prop_oneof![100 => select(VALID), doubtful => select(DOUBTFUL)],
        0..90,
    )
    .prop_map(|pieces| pieces.concat())
}

fn is_json_to_us(value: &str) -> bool {
    !matches!(
        Payload::parse(value, 128, 16).map_err(|rejected| rejected.reason),
        Err(Malformed::Syntax(_))
    )
}

#[derive(Debug, Deserialize, PartialEq)]
struct Typed {
    text: Option<String>,
    #[serde(default)]
    list: Vec<Typed>,
    number: Option<u8>,
    pair: Option<(String, bool)>,
    keyed: Option<BTreeMap<u8, String>>,
    any: Option<Value>,
}

/// Which variant it becomes shows whether keys were lent or copied.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(untagged)]
enum Guessed<'a> {
    Lent(#[serde(borrow)] BTreeMap<&'a str, Value>),
    Copied(Value),
}

#[test]
fn a_value_nests_as_deep_as_in_serde_json() {
    for depth in 125..131 {
        let text = "[".repeat(depth) + &"]".repeat(depth);
        assert_eq!(
            Json::new(&text).unwrap().parse::<Value>().ok(),
            serde_json::from_str(&text).ok()
        );
    }
}

fn typed_text() -> impl Strategy<Value = String> {
    let string = || contents(1).prop_map(|contents| format!("\"{contents}\""));
    let wrong =
        select(&["null", "7", "300", "[]", "{}", "\"x\"", "[null]"][..]).prop_map(String::from);
    Just("{}".to_owned()).prop_recursive(3, 12, 3, move |inner| {
        let member = prop_oneof![
            4 => string().prop_map(|text| format!(r#""te\u0078t" : {text}"#)),
            4 => prop::collection::vec(inner, 0..3).prop_map(|items| format!(r#""list":[ {} ]"#, items.join(" , "))),
            4 => (select(&[r#""pair":[@,true]"#, r#""keyed":{"1":@}"#, r#""any":[@]"#, r#""other":{"a":@}"#][..]), string())
                .prop_map(|(member, text)| member.replace('@', &text)),
            1 => (select(&["text", "list", "number", "pair"][..]), wrong.clone()).prop_map(|(key, value)| format!(r#""{key}":{value}"#)),
        ];
        prop::collection::vec(member, 0..3).prop_map(|members| format!("{{{}}}", members.join(",")))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_same_strings_are_valid_and_mean_the_same(contents in contents(1), after in select(&["", " ", "\"", ",\"\\\\\""][..])) {
        let text = format!("\"{contents}\"{after}");
        prop_assert_eq!(is_json_to_us(&text), Json::new(&text).is_ok());
        if let Ok(json) = Json::new(&text) {
            prop_assert_eq!(json.string().map(String::from), serde_json::from_str::<String>(&text).ok());
        }
    }

    #[test]
    fn the_same_runs_of_tokens_are_valid(tokens in prop::collection::vec(select(TOKENS), 0..6)) {
        for frame in ["@", "[@]", r#"{"params":{@}}"#, r#"{"params":{"_meta":@}}"#, r#"{"a":[{"b":@}]}"#, r#"{"a":{@}}"#, "1@"] {
            let text = frame.replace('@', &tokens.concat());
            prop_assert_eq!(is_json_to_us(&text), Json::new(&text).is_ok(), "{}", text);
        }
    }

    #[test]
    fn typed_decoding_has_the_same_outcome(text in typed_text()) {
        if let Ok(json) = Json::new(&text) {
            let said = |outcome: serde_json::Result<Typed>| outcome.map_err(|error| error.to_string());
            prop_assert_eq!(said(json.parse()), said(serde_json::from_str(&text)));
            prop_assert_eq!(json.parse::<Value>().ok(), serde_json::from_str(&text).ok());
            prop_assert_eq!(json.parse::<Guessed<'_>>().ok(), serde_json::from_str(&text).ok());
        }
    }
}
