//! A server's process tree.
#![cfg(unix)]

use std::process::{Command, Stdio};
use std::time::Duration;

use mcp_session_driver::runtime::Runtime;
use mcp_session_std::client::{Client, Error, Options};

crate::on_each_runtime!(an_exit_is_noticed_while_a_helper_holds_the_output);

/// The result of the probe, quoted for the shell.
const DISCOVERED: &str =
    r#"'{"jsonrpc":"2.0","id":1,"result":{"supportedVersions":["2026-07-28"]}}'"#;

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

/// A loaded machine must not make the client fall back.
fn patient() -> Options {
    Options::new().configure(|config| config.probe_timeout = config.handshake_timeout)
}

fn start(command: Command) -> Result<Client, Error> {
    Client::spawn(command, patient())
}

/// A server behind a wrapper. It ignores SIGTERM and the end of its input.
fn stubborn_server() -> String {
    format!("trap '' TERM; (read line; echo {DISCOVERED}; echo running >&2; sleep 600; true); true")
}

/// Every process of a tree inherits standard error, so that ends only when they all have.
fn assert_ends(mut stderr: impl std::io::Read + Send + 'static) {
    let (sender, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(std::io::copy(&mut stderr, &mut std::io::sink())));
    let outcome = ended.recv_timeout(Duration::from_secs(120));
    outcome.expect("a process is left").unwrap();
}

#[test]
fn closing_ends_the_whole_tree() {
    let (stderr, writer) = std::io::pipe().unwrap();
    let mut command = shell(&stubborn_server());
    command.stderr(writer);
    start(command).unwrap().close();
    assert_ends(stderr);
}

#[test]
fn the_tree_ends_even_if_the_client_is_killed() {
    use std::io::BufRead;

    let mut client = Command::new(env!("CARGO_BIN_EXE_everything-client"))
        .args(["call", "echo", "{}", "--", "sh", "-c", &stubborn_server()])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stderr = std::io::BufReader::new(client.stderr.take().unwrap());
    let mut lines = (&mut stderr).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("speaking")));
    client.kill().unwrap();
    client.wait().unwrap();
    assert_ends(stderr);
}

async fn an_exit_is_noticed_while_a_helper_holds_the_output<R: Runtime + Default>() {
    // The helper answers the probe, so it is known to be running.
    let helper = format!(r#"sh -c 'echo "$0"; while sleep 1; do echo; done' {DISCOVERED}"#);
    // The second one leaves the process group, where the system has the program for that.
    for launcher in ["", "$(command -v setsid)"] {
        let server = shell(&format!(
            "read line; {launcher} {helper} & read line; exit 7"
        ));
        let client = mcp_session_driver::client::Client::<R>::spawn(server, patient());
        let client = client.await.unwrap();
        let error = client.call_tool("echo", ()).await.unwrap_err();
        assert!(
            matches!(&error, Error::OutcomeUnknown(cause) if cause.contains("status: 7")),
            "{error}"
        );
    }
}

#[test]
fn the_error_has_the_status_and_the_end_of_a_piped_standard_error() {
    let mut command = shell("echo 'No module named notes' >&2; exit 3");
    command.stderr(Stdio::piped());
    let error = start(command).unwrap_err().to_string();
    assert!(error.contains("status: 3"), "{error}");
    assert!(error.contains("No module named notes"), "{error}");
}
