//! What stands between a measured client and the server: socat for TLS, and tinyproxy.

use std::{fs, net::TcpListener, process::Command};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::server::{Cores, Server};

/// HTTPS in front of a server. Its programs share the server's core, and end when it is dropped.
pub struct Https {
    folder: TempDir,
    tls: Server,
    proxy: Option<Server>,
}

impl Https {
    pub fn start(server: &Server, is_proxied: bool, cores: &Cores) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let command = |line: &str| {
            let mut words = line.split_whitespace();
            let mut command = Command::new(words.next().unwrap_or_default());
            command.args(words).current_dir(&folder);
            command
        };
        let made = command(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=bench
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE
             -keyout key.pem -out certificate.pem",
        )
        .output()?;
        ensure!(made.status.success(), "openssl made no certificate");

        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let mut socat = command(&format!(
            "socat OPENSSL-LISTEN:{},bind=127.0.0.1,fork,backlog=128,nodelay,verify=0,cert=certificate.pem,key=key.pem
             TCP:{},nodelay",
            address.port(),
            server.address
        ));
        let tls = Server::spawn_listening(&mut socat, address, cores)?;

        let mut proxy = None;
        if is_proxied {
            let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
            let settings = format!(
                "Listen 127.0.0.1\nPort {}\nConnectPort {}\nLogLevel Critical\n",
                address.port(),
                tls.address.port()
            );
            fs::write(folder.path().join("proxy.conf"), settings)?;
            let mut tinyproxy = command("tinyproxy -d -c proxy.conf");
            proxy = Some(Server::spawn_listening(&mut tinyproxy, address, cores)?);
        }
        Ok(Self { folder, tls, proxy })
    }

    /// Gives `client` its URL, the certificate to trust and the proxy.
    pub fn direct(&self, client: &mut tokio::process::Command) {
        client.arg(format!("https://{}/mcp", self.tls.address));
        client.env("SSL_CERT_FILE", self.folder.path().join("certificate.pem"));
        if let Some(proxy) = &self.proxy {
            client.arg(format!("--proxy=http://{}", proxy.address));
        }
    }
}
