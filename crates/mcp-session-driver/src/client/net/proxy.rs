//! Which proxy a connection goes through, and how to ask it for a tunnel.

use std::io;
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use mcp_session_core::client::USER_AGENT;
use percent_encoding::percent_decode_str;
use url::Url;

use super::{ConnectError, Connection, Forwarding, Origin};

/// Which HTTP proxy to go through.
#[derive(Clone, Debug)]
pub struct Proxy(Choice);

#[derive(Clone, Debug)]
enum Choice {
    Environment,
    Direct,
    Always(ProxyServer),
}

impl Proxy {
    /// The one that the environment names: `https_proxy` for `https` and `wss`, `http_proxy` for `http` and
    /// `ws`, or else `all_proxy`, each in lower or upper case. Loopback and the hosts in `no_proxy` go direct.
    pub fn from_env() -> Self {
        Self(Choice::Environment)
    }

    /// None, whatever the environment says.
    pub fn none() -> Self {
        Self(Choice::Direct)
    }

    /// This one, for every host, loopback included. Write it as `http://[USER:PASSWORD@]HOST:PORT`, or with
    /// `https` for TLS to the proxy itself.
    pub fn url(url: &str) -> Result<Self, ConnectError> {
        let server = ProxyServer::parse(url, "setting")?;
        Ok(Self(Choice::Always(server)))
    }

    pub(super) fn server_for(&self, origin: &Origin) -> Result<Option<ProxyServer>, ConnectError> {
        match &self.0 {
            Choice::Environment => from_variables(origin, |name| std::env::var(name).ok()),
            Choice::Direct => Ok(None),
            Choice::Always(server) => Ok(Some(server.clone())),
        }
    }
}

fn from_variables(
    origin: &Origin,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<ProxyServer>, ConnectError> {
    let first_set = |names: &[&'static str]| {
        names.iter().find_map(|&name| {
            let value = variable(name)?;
            (!value.trim().is_empty()).then_some((name, value))
        })
    };
    let names: &[_] = if origin.tls {
        &["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]
    } else if variable("REQUEST_METHOD").is_some() {
        // Under CGI, anybody can set HTTP_PROXY by sending a `Proxy` header.
        &["all_proxy", "ALL_PROXY"]
    } else {
        &["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]
    };
    let Some((name, url)) = first_set(names) else {
        return Ok(None);
    };
    let (_, exceptions) = first_set(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
    let mut exceptions = exceptions.split([',', ' ']);
    if origin.is_loopback() || exceptions.any(|entry| is_excepted(origin, entry.trim())) {
        return Ok(None);
    }
    ProxyServer::parse(&url, &format!("in {name}")).map(Some)
}

/// Whether an entry of `no_proxy` covers `origin`. An entry is `*`, a network, an address, or a domain with
/// all its subdomains. The last two may have a port.
fn is_excepted(origin: &Origin, entry: &str) -> bool {
    let address = origin.host.parse::<IpAddr>();
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_ok_and(|address| network.contains(&address));
    }
    let port = format!(":{}", origin.port);
    let host = entry.strip_suffix(&port).unwrap_or(entry);
    if address.is_ok() {
        return host.trim_matches(['[', ']']).parse() == address;
    }
    let domain = host.trim_start_matches('*').trim_matches('.');
    let subdomain = format!(".{}", origin.host.trim_end_matches('.'));
    subdomain.ends_with(&format!(".{}", domain.to_ascii_lowercase()))
}

/// The `Basic` credentials for a URL's user name and password, if it has any.
pub(in crate::client) fn basic_authorization(url: &Url) -> Option<String> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let pair: Vec<u8> = percent_decode_str(&pair).collect();
    Some(format!("Basic {}", BASE64_STANDARD.encode(pair)))
}

#[derive(Clone, Debug)]
pub(super) struct ProxyServer {
    pub(super) origin: Origin,
    pub(super) forwarding: Forwarding,
}

impl ProxyServer {
    /// The URL can hold a password, so errors name its `source` instead.
    fn parse(url: &str, source: &str) -> Result<Self, ConnectError> {
        let unusable = |cause: &dyn std::fmt::Display| ConnectError::Proxy {
            proxy: source.into(),
            status: None,
            cause: format!("is unusable: {cause}"),
        };
        let url = url.trim();
        let scheme = if url.contains("://") { "" } else { "http://" };
        let url = Url::parse(&format!("{scheme}{url}")).map_err(|fault| unusable(&fault))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(unusable(&"only http and https proxies are supported"));
        }
        Ok(Self {
            origin: Origin::of(url.as_str()).map_err(|fault| unusable(&fault))?,
            forwarding: Forwarding {
                authorization: basic_authorization(&url),
            },
        })
    }

    /// Sends `CONNECT`, and returns the status of the answer.
    pub(super) async fn ask_for_tunnel(
        &self,
        connection: &mut Connection,
        target: &Origin,
    ) -> io::Result<u16> {
        let mut request =
            format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\nUser-Agent: {USER_AGENT}\r\n");
        if let Some(credentials) = &self.forwarding.authorization {
            request += &format!("Proxy-Authorization: {credentials}\r\n");
        }
        request += "\r\n";
        connection.write_all(request.as_bytes()).await?;
        // In TLS and in HTTP the client speaks first, so nothing from the server can be behind the head.
        Ok(connection.read_head().await?.status().as_u16())
    }

    pub(super) fn check_answer(
        &self,
        answer: io::Result<u16>,
        target: &Origin,
    ) -> Result<(), ConnectError> {
        let cause = match &answer {
            Ok(200..300) => return Ok(()),
            Ok(status @ (401 | 407)) => {
                format!("wants a valid user name and password in its URL (HTTP {status})")
            }
            Ok(status) => format!("refused a tunnel to {target} (HTTP {status})"),
            Err(error) => format!("opened no tunnel to {target}: {error}"),
        };
        Err(ConnectError::Proxy {
            proxy: self.origin.to_string(),
            status: answer.ok(),
            cause,
        })
    }

    pub(super) fn unreachable(&self, error: &ConnectError) -> ConnectError {
        ConnectError::Proxy {
            proxy: self.origin.to_string(),
            status: None,
            cause: format!("is out of reach: {error}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(url: &str, variables: &[(&str, &str)]) -> Result<Option<ProxyServer>, ConnectError> {
        from_variables(&Origin::of(url).unwrap(), |wanted| {
            let (_, value) = variables.iter().find(|(name, _)| *name == wanted)?;
            Some(value.to_string())
        })
    }

    fn proxy_host(url: &str, variables: &[(&str, &str)]) -> Option<String> {
        Some(choose(url, variables).unwrap()?.origin.host)
    }

    #[test]
    fn each_scheme_has_its_variable_and_lower_case_comes_first() {
        let all = [
            ("http_proxy", ""),
            ("HTTP_PROXY", "plain:3128"),
            ("https_proxy", "http://secure:3128/"),
            ("HTTPS_PROXY", "http://shadowed:3128"),
            ("ALL_PROXY", "http://any:3128"),
        ];
        for (url, variables, expected) in [
            ("http://a.test", &all[..], Some("plain")),
            ("ws://a.test", &all[..], Some("plain")),
            ("https://a.test", &all[..], Some("secure")),
            ("wss://a.test", &all[..], Some("secure")),
            ("http://a.test", &all[2..], Some("any")),
            ("https://a.test", &all[..2], None),
            ("http://a.test", &[all[1], ("REQUEST_METHOD", "GET")], None),
        ] {
            assert_eq!(proxy_host(url, variables).as_deref(), expected, "{url}");
        }
    }

    #[test]
    fn loopback_and_the_exceptions_go_direct() {
        for (host, no_proxy, is_direct) in [
            ("localhost", "", true),
            ("app.localhost", "", true),
            ("127.0.0.2", "", true),
            ("[::1]", "", true),
            ("a.test", "", false),
            ("a.test", "*", true),
            ("a.test", "b.test, A.test", true),
            ("a.test.", "a.test", true),
            ("a.test", ".a.test", true),
            ("x.a.test", "a.test", true),
            ("x.a.test", "*.a.test", true),
            ("xa.test", "a.test", false),
            ("a.test:81", "a.test:81", true),
            ("a.test:81", "a.test:82", false),
            ("192.0.2.7", "192.0.2.0/24", true),
            ("192.0.2.7", "192.0.2.7:80", true),
            ("192.0.2.7", "2.7,198.51.100.0/24", false),
            ("[2001:db8::1]", "2001:db8::/32", true),
            ("[2001:db8::1]", "[2001:db8:0::1]", true),
        ] {
            let variables = [("http_proxy", "proxy:1"), ("NO_PROXY", no_proxy)];
            let proxy = proxy_host(&format!("http://{host}/mcp"), &variables);
            assert_eq!(proxy.is_none(), is_direct, "{host} with {no_proxy:?}");
        }
    }

    #[test]
    fn credentials_are_decoded_and_never_shown() {
        let proxy = choose("http://a.test", &[("http_proxy", "me:p%40ss@proxy:1")]);
        let proxy = proxy.unwrap().unwrap();
        let expected = Some("Basic bWU6cEBzcw==");
        assert_eq!(proxy.forwarding.authorization.as_deref(), expected);
        assert!(!format!("{proxy:?}").contains("bWU6"));

        let socks = choose("http://a.test", &[("ALL_PROXY", "socks5://me:pw@proxy")]);
        assert_eq!(
            socks.unwrap_err().to_string(),
            "the proxy in ALL_PROXY is unusable: only http and https proxies are supported"
        );
    }
}
