//! The client, as plain blocking calls.
//!
//! ```no_run
//! use mcp_session_std::client::{Client, json};
//!
//! let client = Client::connect("http://127.0.0.1:8808/mcp")?;
//! let reply = client.call_tool_with_progress("count", json!({"n": 3}), |step| println!("{}", step.progress()))?;
//! println!("{}", reply.text());
//! client.close();
//! # Ok::<(), mcp_session_std::client::Error>(())
//! ```

use std::future::{Ready, ready};
use std::io::{Read, Write};
use std::process::Command;

use mcp_session_driver::client as driver;
#[doc(inline)]
pub use mcp_session_driver::client::prelude::*;
use mcp_session_driver::runtime::{Blocking, Socket};
use serde::Serialize;

use crate::Threads;
use crate::sleeper::{block_on_client, run_in_pool};

/// Makes a callback for [`Options::on_request`] or [`Options::token_provider`] out of a plain function,
/// which may block.
pub fn blocking<In, Out>(callback: impl Fn(In) -> Out) -> impl Fn(In) -> Ready<Out> + Clone {
    let callback = std::sync::Arc::new(callback);
    move |input| ready(callback(input))
}

/// Makes the two halves of a stream fit for [`Connector::dial`]. Each gets a thread.
pub fn socket<R, W>(reader: R, writer: W) -> std::io::Result<impl Socket>
where
    R: Read + Send + 'static,
    W: Write + Send + 'static,
{
    Blocking::new(reader, writer)
}

/// Connects to the Unix socket at `path`, whatever host the URL names. Give it to [`Options::connector`].
#[cfg(unix)]
pub fn unix_socket(path: impl Into<std::path::PathBuf>) -> Connector {
    let path = path.into();
    Connector::new().dial(async |_| {
        let stream = std::os::unix::net::UnixStream::connect(path)?;
        socket(stream.try_clone()?, UnixWriter(stream))
    })
}

/// Ends the whole connection when it is dropped, and with it the thread that reads.
#[cfg(unix)]
struct UnixWriter(std::os::unix::net::UnixStream);

#[cfg(unix)]
impl Write for UnixWriter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.0.flush()
    }
}

#[cfg(unix)]
impl Drop for UnixWriter {
    fn drop(&mut self) {
        // This fails only if the peer has gone already.
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

/// Speaks to a server over any byte stream, one message to a line. Closing the client drops `writer`.
pub fn connect_pipe(
    reader: impl Read + Send + 'static,
    writer: impl Write + Send + 'static,
    options: Options,
) -> Result<Client, Error> {
    let socket = socket(reader, writer).map_err(|error| Error::Unreachable(error.to_string()))?;
    block_on_client(driver::Client::connect_pipe_on(Threads, socket, options)).map(Client)
}

/// A connection to one server. Clones share it, and any number of threads may call at once.
///
/// Each method is the blocking form of its namesake on [`driver::Client`], which has the details.
#[derive(Clone, Debug)]
pub struct Client(driver::Client<Threads>);

impl Client {
    /// Connects to `url`, and finds what the server there speaks.
    pub fn connect(url: &str) -> Result<Self, Error> {
        Self::connect_with(url, Options::default())
    }

    /// Like [`Self::connect`], with settings and callbacks.
    pub fn connect_with(url: &str, options: Options) -> Result<Self, Error> {
        block_on_client(driver::Client::connect_with(url, options)).map(Self)
    }

    /// Starts `command`, and speaks to it over its standard input and output.
    pub fn spawn(command: Command, options: Options) -> Result<Self, Error> {
        block_on_client(driver::Client::spawn(command, options)).map(Self)
    }

    /// Takes up the session and the calls of [`Self::save`] or [`Self::suspend`].
    pub fn restore(saved: &[u8], options: Options) -> Result<(Self, Vec<Call>), Error> {
        let (client, calls) = driver::Client::restore(saved, options)?;
        Ok((Self(client), calls.into_iter().map(Call).collect()))
    }

    /// The dialect, revision and capabilities that the latest handshake found.
    pub fn server(&self) -> ServerInfo {
        self.0.server()
    }

    /// The ID of the Streamable HTTP session. It is a credential.
    pub fn session_id(&self) -> Option<String> {
        self.0.session_id()
    }

    /// Sets or removes one of the extra headers, for all later HTTP requests.
    pub fn set_header(&self, name: &str, value: Option<&str>) -> Result<(), Error> {
        self.0.set_header(name, value)
    }

    /// Calls a tool.
    pub fn call_tool(&self, name: &str, arguments: impl Serialize) -> Result<Reply, Error> {
        self.send(Request::tool(name, arguments))
    }

    /// Calls a tool, and hands each step of its progress to `on_progress`, on this thread.
    pub fn call_tool_with_progress(
        &self,
        name: &str,
        arguments: impl Serialize,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Reply, Error> {
        let request = Request::tool(name, arguments).with_progress();
        let start = self.0.prepare(request);
        // `on_progress` must run on this thread, so the pool hands the call back at its first step.
        let (mut call, mut step) = run_in_pool(async {
            let mut call = start();
            let first_step = call.progress().await;
            (Call(call), first_step)
        });
        while let Some(progress) = step {
            on_progress(progress);
            step = call.progress();
        }
        call.finish()
    }

    /// Sends a request of any method, such as `prompts/get`. `()` stands for no parameters.
    pub fn request(&self, method: &str, params: impl Serialize) -> Result<Reply, Error> {
        self.send(Request::new(method.to_owned(), params))
    }

    /// Gets every page of a list such as `tools/list`, and returns them as one result.
    pub fn list(&self, method: &str) -> Result<Reply, Error> {
        block_on_client(self.0.list(method))
    }

    /// Sends a notification of any method, and waits until the server has taken it.
    pub fn notify(&self, method: &str, params: impl Serialize) -> Result<(), Error> {
        block_on_client(self.0.notify(method, params))
    }

    /// Sends `request`, and returns at once.
    pub fn start(&self, request: Request) -> Call {
        Call(self.0.start(request))
    }

    /// Replaces the client's subscription, and returns the part that the server can deliver.
    /// The changes come from [`Self::next_event`].
    pub fn subscribe(&self, subscription: Subscription) -> Result<Subscription, Error> {
        block_on_client(self.0.subscribe(subscription))
    }

    /// The next log message, change notification or notice; `None` once the client has closed.
    pub fn next_event(&self) -> Option<Event> {
        block_on_client(self.0.next_event())
    }

    /// The client's state. It holds credentials.
    pub fn save(&self) -> Result<Vec<u8>, Error> {
        self.0.save()
    }

    /// Saves the client and stops it, and leaves the session open for [`Self::restore`].
    pub fn suspend(&self) -> Result<Vec<u8>, Error> {
        self.0.suspend()
    }

    /// Cancels the calls in flight and ends the session, for every clone.
    pub fn close(&self) {
        block_on_client(self.0.close());
    }

    /// Sends `request`, and waits for the outcome.
    fn send(&self, request: Request) -> Result<Reply, Error> {
        let start = self.0.prepare(request);
        run_in_pool(async { start().finish().await })
    }
}

/// A call in flight. Dropping it cancels the call.
#[derive(Debug)]
#[must_use = "dropping a call cancels it"]
pub struct Call(driver::Call<Threads>);

impl Call {
    /// The name by which events and server requests refer to it.
    pub fn id(&self) -> CallId {
        self.0.id()
    }

    /// The next step of its progress, or `None` once the outcome is there.
    pub fn progress(&mut self) -> Option<Progress> {
        block_on_client(self.0.progress())
    }

    /// Waits for the outcome.
    pub fn finish(self) -> Result<Reply, Error> {
        block_on_client(self.0.finish())
    }
}
