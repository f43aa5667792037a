//! litemcp with one tool, on its default settings and the system's allocator, as it measures itself.

use litemcp::prelude::*;

fn main() -> std::io::Result<()> {
    let schema = zod::object().field("text", zod::string());
    let server = ServerBuilder::new("peer-litemcp", "0.0.0")
        .tool_typed("echo", "Returns its text", schema, |arguments| {
            Ok(arguments["text"].clone())
        })
        .bind("127.0.0.1:0")?;
    println!("listening on http://{}/mcp", server.local_addr()?);
    server.serve()
}
