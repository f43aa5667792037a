//! Where a server's metadata may send its client.
//!
//! Every URL of a login comes from the server or from a document that it points to. Without a rule, a
//! server on the internet could use its clients to reach what is behind their firewalls.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use url::{Host, Url};

use crate::Error;
use crate::error::shown;

/// Where a server is. Its metadata may lead to its own network or to a wider one, and never inwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Network {
    /// This machine.
    Loopback,
    /// A private network, such as `10.0.0.0/8`.
    Private,
    /// The internet.
    Public,
}

impl Network {
    /// The network of `address`. It is `None` where no web server belongs, as with link-local addresses,
    /// at which clouds hand out credentials.
    pub fn of_address(address: IpAddr) -> Option<Self> {
        match address {
            IpAddr::V4(address) => Self::of_v4(address),
            IpAddr::V6(address) => Self::of_v6(address),
        }
    }

    fn of_v4(address: Ipv4Addr) -> Option<Self> {
        match address.octets() {
            [127, ..] => Some(Self::Loopback),
            // "This network", link-local, protocol assignments, multicast and reserved.
            [0, ..] | [169, 254, ..] | [192, 0, 0, _] | [224..=255, ..] => None,
            // RFC 1918, and the shared range that carriers and overlay networks use.
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => {
                Some(Self::Private)
            }
            _ => Some(Self::Public),
        }
    }

    fn of_v6(address: Ipv6Addr) -> Option<Self> {
        let embedded = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
        match address.segments() {
            [0, 0, 0, 0, 0, 0, 0, 1] => Some(Self::Loopback),
            // IPv4-mapped, NAT64 and 6to4 addresses lead to the IPv4 address inside them.
            [0, 0, 0, 0, 0, 0xffff, high, low]
            | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
            | [0x2002, high, low, ..] => Self::of_v4(embedded(high, low)),
            [0xfc00..=0xfdff, ..] => Some(Self::Private),
            [0x2000..=0x3fff, ..] => Some(Self::Public),
            _ => None,
        }
    }

    /// The network of `url`, if its host is an address or `localhost`. Other names must be resolved.
    pub fn of_url(url: &Url) -> Option<Self> {
        match url.host()? {
            Host::Ipv4(address) => Self::of_v4(address),
            Host::Ipv6(address) => Self::of_v6(address),
            Host::Domain("localhost") => Some(Self::Loopback),
            Host::Domain(_) => None,
        }
    }

    /// Whether the metadata of a server on this network may lead to `address`.
    pub fn may_reach(self, address: IpAddr) -> bool {
        Self::of_address(address).is_some_and(|network| network >= self)
    }

    /// Checks as much as `url` itself shows: it is HTTPS or loopback HTTP, and does not lead inwards. The
    /// host must also check what a name resolves to, with [`Self::may_reach`].
    pub fn check_url(self, url: &Url) -> Result<(), Error> {
        let network = Self::of_url(url);
        let is_secure = match url.scheme() {
            "https" => true,
            "http" => network == Some(Self::Loopback),
            _ => false,
        };
        if !is_secure {
            return Err(Error::InsecureUrl { url: shown(url) });
        }
        let is_allowed = match network {
            Some(network) => network >= self,
            None => url.domain().is_some(),
        };
        if !is_allowed {
            return Err(Error::PrivateAddress { url: shown(url) });
        }
        Ok(())
    }
}
