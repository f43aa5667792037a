//! Starts a server together with its store, and with the node that owns its sessions.

use std::{net::TcpListener, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{
    rows::{Store, Workload},
    server::{Cores, Server},
};

/// The store keeps its files in `folder`.
pub fn start(
    path: &Path,
    flags: &[&str],
    workload: Workload,
    folder: &Path,
    cores: &Cores,
) -> Result<Server> {
    let node = |more: &[&str]| {
        Server::start(
            path,
            &[flags, more].concat(),
            workload.server_threads,
            cores,
        )
    };
    match workload.store {
        Store::Memory => node(&[]),
        Store::File => node(&[
            "--store",
            folder
                .join("sessions")
                .to_str()
                .context("a path that is not UTF-8")?,
        ]),
        Store::Valkey | Store::Relayed => {
            let valkey = start_valkey(folder, cores)?;
            let url = format!("redis://{}", valkey.address);
            let mut server = node(&["--store", &url])?;
            server.owner = (workload.store == Store::Relayed)
                .then(|| node(&["--store", &url]))
                .transpose()?
                .map(Box::new);
            server.valkey = Some(valkey.into());
            Ok(server)
        }
    }
}

/// It syncs every write to disk, as the file does.
fn start_valkey(folder: &Path, cores: &Cores) -> Result<Server> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut command = Command::new("valkey-server");
    command.args([
        "--bind",
        "127.0.0.1",
        "--port",
        &address.port().to_string(),
        "--save",
        "",
    ]);
    command.args(["--appendonly", "yes", "--appendfsync", "always"]);
    Server::spawn_listening(command.current_dir(folder), address, cores)
}
