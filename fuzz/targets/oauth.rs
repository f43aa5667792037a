#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| mcp_session_sim::properties::oauth(bytes));
