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
            let expected = serde_json::from_str::<String>(&json.normalised()).unwrap();
            prop_assert_eq!(json.string().unwrap(), &*expected);
            let object = format!(r#"{{"a":{json},"b":"\""}}"#);
            prop_assert_eq!(Json::new(&object).unwrap().get("a"), Some(json));
            prop_assert_eq!(serde_json::from_str(&text).unwrap_or(expected.clone()), expected);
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
            let normal = json.normalised();
            prop_assert_eq!(json.parse::<Typed>().ok(), serde_json::from_str(&normal).ok());
            prop_assert_eq!(json.parse::<Value>().ok(), serde_json::from_str(&normal).ok());
            prop_assert_eq!(json.parse::<Guessed<'_>>().ok(), serde_json::from_str(&normal).ok());
        }
    }

    #[test]
    fn escapes_decode_as_lossy_utf_16(units in prop::collection::vec(select(&[0x41_u16, 0xd83d, 0xdbff, 0xdc00, 0xde80, 0xe000][..]), 0..30)) {
        let escapes: String = units.iter().map(|unit| format!(r"\u{unit:04x}")).collect();
        let text = format!("\"{escapes}\"");
        prop_assert_eq!(Json::new(&text).unwrap().string().unwrap(), String::from_utf16_lossy(&units));
    }
}

fn json(text: &str) -> Json<'_> {
    Json::new(text).unwrap()
}

#[test]
fn half_a_surrogate_pair_is_replaced_in_every_kind_of_type_but_raw_json() {
    #[derive(Debug, Deserialize, PartialEq)]
    struct Name(String);

    #[derive(Debug, Deserialize, PartialEq)]
    enum Shape {
        Pair(Name, char),
    }

    let shape = json(r#"{"Pair": ["report \ud83d", "\udc00"]}"#).parse();
    let name = Name("report \u{fffd}".into());
    assert_eq!(shape.ok(), Some(Shape::Pair(name, '\u{fffd}')));

    let object = json(r#"{"\ud83d": ["\ud83d"]}"#);
    assert_eq!(object.get("\u{fffd}").unwrap().text(), r#"["\ud83d"]"#);
    let raw: BTreeMap<String, &serde_json::value::RawValue> = object.parse().unwrap();
    assert_eq!(raw["\u{fffd}"].get(), r#"["\ud83d"]"#);
    assert_eq!(serde_json::to_string(&object).unwrap(), object.text());
}

#[test]
fn a_whole_number_is_an_integer_however_it_is_written() {
    for (text, expected) in [
        ("3.0", Some(3)),
        ("-3.000", Some(-3)),
        ("-0.0", Some(0)),
        ("1e2", Some(100)),
        ("0.0120E+4", Some(120)),
        ("1500e-2", Some(15)),
        ("9007199254740993.0", Some(9_007_199_254_740_993)),
        ("3.5", None),
        ("1.0000000000000000001", None),
        ("1e-1", None),
        ("1e19", None),
        ("1e2000000000", None),
        ("1e99999999999999999999", None),
        (r#""3.0""#, None),
    ] {
        assert_eq!(json(text).parse::<i64>().ok(), expected, "{text}");
    }
    assert!(json("3.0").parse::<Value>().unwrap().is_f64());
}

#[test]
fn an_error_names_its_field() {
    let text = r#"{"number": 1.0, "list": [{}, {"number": 300}]}"#;
    assert_eq!(
        json(text).parse::<Typed>().unwrap_err().to_string(),
        "`list[1].number`: invalid value: integer `300`, expected u8"
    );
}
