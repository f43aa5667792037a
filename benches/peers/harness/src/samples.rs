//! The texts, arguments, headers and tools that the workloads send.

use serde_json::{Value, json};

pub const SHORT_TEXT: &str = "What is the weather in Lisbon today?";

/// Prose, code and logs, as a tool that reads files returns them. It has escapes and non-ASCII.
pub fn document(bytes: usize) -> String {
    const LINES: [&str; 10] = [
        "The report covers the third quarter, and compares each region with the same period of last year.",
        "\tlet path = config.get(\"root\").unwrap_or(\"C:\\\\Users\\\\build\");",
        "Les résultats dépassent les prévisions, malgré un été difficile à Zürich et à São Paulo.",
        "2026-03-14T09:26:53Z INFO request finished status=200 path=/api/v2/orders elapsed=41ms",
        "    if (items.length === 0) { return null; }",
        "東京の売上は前年より一割増えました。 ✅ 🚀",
        "",
        "- See [the guide](https://example.com/docs/setup) before changing the `timeout` setting.",
        "Most of the remaining work is in the importer, which still reads each file twice — once to count.",
        "}",
    ];
    let mut text = String::new();
    // An irregular order and line numbers, so that the branch predictor cannot learn the text.
    let mut state = 1_u32;
    while text.len() < bytes {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        text += &format!(
            "{} {}\n",
            state >> (16 + (state >> 28)),
            LINES[(state >> 8) as usize % LINES.len()]
        );
    }
    text.truncate(
        (0..=bytes)
            .rfind(|&end| text.is_char_boundary(end))
            .unwrap_or(0),
    );
    text
}

/// About 2 KiB of objects, arrays and numbers, six levels deep.
pub fn nested() -> Value {
    let filter = |n: u32| {
        json!({"field": format!("metrics.latency.p{n}"), "negate": n.is_multiple_of(2), "weight": f64::from(n) / 8.0,
               "any": [{"range": {"from": n * 100, "to": null}}, {"tags": ["prod", "eu-west", "canary"]}]})
    };
    json!({"filters": (0..12).map(filter).collect::<Vec<_>>(), "page": {"size": 50, "sort": ["-time", "name"]}})
}

/// What a request carries after a gateway: a 2 KiB token, cookies, and 20 further headers.
pub fn gateway_headers() -> String {
    let token = "eyJhbGciOiJSUzI1NiIsInR5cCI6IkpX".repeat(64);
    let cookies = "preference=0123456789abcdef0123; ".repeat(12);
    let others =
        (0..20).map(|n| format!("X-Gateway-Field-{n}: 4bf92f3577b34da6a3ce929d0e0e4736\r\n"));
    format!("Authorization: Bearer {token}\r\nCookie: {cookies}last=1\r\n")
        + &others.collect::<String>()
}

/// A JWT with RS256 and the usual claims, which expires in 2100. Its private key was not kept.
pub fn token_header() -> String {
    let token = include_str!("../token/token.txt").trim();
    format!("Authorization: Bearer {token}\r\n")
}

/// The flags with which the demo server accepts that token, and fetches nothing.
pub const ISSUER_FLAGS: [&str; 3] = [
    "--issuer=https://login.example",
    "--resource=https://bench.example/mcp",
    concat!("--jwks=", include_str!("../token/keys.json")),
];

/// The definitions of 200 tools.
pub fn tools() -> Vec<Value> {
    let tool = |n| {
        let query = json!({"type": "string", "description": "Words that a record must contain"});
        let properties = json!({"query": query, "limit": {"type": "integer", "minimum": 1}});
        json!({"name": format!("search_{n}"),
               "description": "Searches one collection and returns the matching records, newest first.",
               "inputSchema": {"type": "object", "properties": properties, "required": ["query"]}})
    };
    (0..200).map(tool).collect()
}
