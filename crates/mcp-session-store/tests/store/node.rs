//! A server in the test's own process, with the limits that the test needs.

use std::io;
use std::thread::JoinHandle;

use mcp_session_driver::store::Store;
use mcp_session_driver::{
    Call, Config, Limits, Progress, Reply, RpcError, Server, Value, bind, json,
};
use testkit::{Site, rpc};

/// Reports progress up to its argument `n`, and returns a text of `len` bytes.
async fn count(call: Call) -> Result<Reply, RpcError> {
    let number = |name| {
        let argument = call.arguments().get(name);
        argument.map_or(0, |number| number.parse::<u32>().unwrap())
    };
    let len = number("len") as usize;
    for step in 1..=number("n") {
        call.progress(Progress::new(step).message(&"x".repeat(1000)))
            .await?;
    }
    Ok(Reply::text("x".repeat(len)))
}

/// A call with a result of `len` bytes.
pub(crate) fn large(id: u32, len: usize) -> Value {
    rpc::call(id, "count", json!({ "len": len }))
}

pub(crate) struct Node {
    pub(crate) site: Site,
    pub(crate) server: Server,
    serving: JoinHandle<io::Result<()>>,
}

impl Node {
    pub(crate) fn start(store: impl Store, set_limits: impl FnOnce(&mut Limits)) -> Self {
        let mut config = Config::new("test", "1");
        set_limits(&mut config.limits);
        config
            .capabilities
            .insert("resources".into(), json!({ "subscribe": true }));
        let server = Server::builder(config, count).store(store).build();
        let listener = bind("127.0.0.1:0").unwrap();
        Self {
            site: Site(listener.local_addr().unwrap()),
            server: server.clone(),
            serving: std::thread::spawn(|| mcp_session_std::serve(listener, server)),
        }
    }

    pub(crate) fn stop(self) {
        self.server.shut_down();
        self.serving.join().unwrap().unwrap();
    }
}
