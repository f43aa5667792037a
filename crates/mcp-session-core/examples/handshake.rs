//! The server's half of a handshake, with no transport and no session table.

use mcp_session_core::handshake::{Introduction, Offer, ServerHandshake, ServerState};
use mcp_session_core::{Dialect, Json, Version, json};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // A client from the future offers a version that nobody speaks yet.
    let params = Json::new(r#"{"protocolVersion":"2031-01-01","capabilities":{"roots":{}}}"#)?;
    let offer = Offer::read(params)?;
    assert_eq!(offer.version, Version::V2025_11_25);

    let mut handshake = ServerHandshake::new(Dialect::Streamable, offer.version);
    handshake.check_initialize()?;
    handshake.handle_initialize(offer.version);
    assert_eq!(handshake.state(), ServerState::Unconfirmed);

    let introduction = Introduction {
        server_info: &json!({ "name": "example", "version": "1.0.0" }),
        capabilities: &Default::default(),
        instructions: None,
    };
    println!("{}", introduction.result(offer.version));

    // The next request completes the handshake, and its header cannot change the version.
    handshake.handle_request();
    assert_eq!(handshake.state(), ServerState::Established);
    let header = Some(Version::V2025_03_26);
    assert_eq!(handshake.version_for(header), Version::V2025_11_25);
    assert!(handshake.check_initialize().is_err());
    Ok(())
}
