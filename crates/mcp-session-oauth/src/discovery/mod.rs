//! The way from a server's URL to the endpoints of its authorization server.
//!
//! The server's protected resource metadata names an issuer, and the issuer's metadata names the
//! endpoints. A server of revision 2025-03-26 has no resource metadata and is its own issuer. It may have
//! no metadata at all, and then its endpoints are at fixed paths.

mod metadata;
mod search;

use url::Url;

pub use metadata::{
    IssuerMetadata, ResourceMetadata, issuer_metadata_urls, resource_metadata_urls,
};
pub(crate) use metadata::{canonical_uri, endpoint, is_same_issuer};
pub(crate) use search::{Search, Searched};

use crate::{Challenge, Error, Fetch, Fetched, Network};

/// What discovery found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Discovered {
    /// The server's metadata. Revision 2025-03-26 has none.
    pub resource: Option<ResourceMetadata>,
    /// Its authorization server's.
    pub issuer: IssuerMetadata,
    /// Whether nothing was found, so that `issuer` has only the fixed paths of 2025-03-26.
    pub is_assumed: bool,
}

/// What discovery needs next, or its result.
#[derive(Debug)]
pub enum Progress {
    /// Make this request, and pass the outcome to [`Discovery::handle_response`].
    Fetch(Fetch),
    /// Discovery is over.
    Done(Result<Box<Discovered>, Error>),
}

/// One run of discovery.
#[derive(Debug)]
pub struct Discovery {
    server: Url,
    network: Network,
    preferred_issuer: Option<String>,
    search: Search,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    Resource {
        /// The challenge named the document, so its absence does not mean an older server.
        is_promised: bool,
    },
    Issuer {
        issuer: String,
        resource: Option<ResourceMetadata>,
    },
}

impl Discovery {
    /// Starts discovery for `server`, which is on `network` and has sent `challenge`. Among several
    /// issuers it takes `preferred_issuer`, or else the first.
    pub fn start(
        server: &Url,
        network: Network,
        challenge: &Challenge,
        preferred_issuer: Option<&str>,
    ) -> (Self, Progress) {
        let named = challenge.resource_metadata.as_deref();
        let named = named.and_then(|url| server.join(url).ok());
        let mut urls = resource_metadata_urls(server);
        if let Some(named) = &named {
            urls.retain(|url| url != named);
            urls.insert(0, named.clone());
        }
        let mut discovery = Self {
            server: server.clone(),
            network,
            preferred_issuer: preferred_issuer.map(str::to_owned),
            search: Search::new(ResourceMetadata::NAME, urls, network),
            stage: Stage::Resource {
                is_promised: named.is_some(),
            },
        };
        let searched = discovery.search.next();
        let progress = discovery.follow_resource(searched);
        (discovery, progress)
    }

    /// Takes the outcome of the last [`Progress::Fetch`].
    pub fn handle_response(&mut self, fetched: Fetched) -> Progress {
        match &self.stage {
            Stage::Resource { .. } => {
                let parse = |body: &[u8]| ResourceMetadata::parse(body, &self.server);
                let searched = self.search.handle_response(fetched, parse);
                self.follow_resource(searched)
            }
            Stage::Issuer { issuer, resource } => {
                let parse = |body: &[u8]| IssuerMetadata::parse(body, issuer);
                let searched = self.search.handle_response(fetched, parse);
                follow_issuer(searched, issuer, resource)
            }
        }
    }

    fn follow_resource(&mut self, searched: Searched<ResourceMetadata>) -> Progress {
        let is_promised = matches!(self.stage, Stage::Resource { is_promised: true });
        match searched {
            Searched::Fetch(fetch) => Progress::Fetch(fetch),
            Searched::Found(resource) => {
                let issuer = self.choose_issuer(&resource.authorization_servers);
                self.start_issuer(issuer, Some(resource))
            }
            Searched::Absent(_) if !is_promised => {
                self.start_issuer(self.server.origin().ascii_serialization(), None)
            }
            Searched::Absent(error) | Searched::Failed(error) => Progress::Done(Err(error)),
        }
    }

    fn choose_issuer(&self, issuers: &[String]) -> String {
        let preferred = self.preferred_issuer.as_deref();
        let chosen = issuers
            .iter()
            .find(|issuer| preferred.is_some_and(|preferred| is_same_issuer(issuer, preferred)));
        chosen.or(issuers.first()).cloned().unwrap_or_default()
    }

    fn start_issuer(&mut self, issuer: String, resource: Option<ResourceMetadata>) -> Progress {
        let Ok(url) = Url::parse(&issuer) else {
            let fault = "an entry of `authorization_servers` is not a URL";
            return Progress::Done(Err(Error::malformed(ResourceMetadata::NAME, fault)));
        };
        let urls = issuer_metadata_urls(&url);
        self.search = Search::new(IssuerMetadata::NAME, urls, self.network);
        let progress = follow_issuer(self.search.next(), &issuer, &resource);
        self.stage = Stage::Issuer { issuer, resource };
        progress
    }
}

fn follow_issuer(
    searched: Searched<IssuerMetadata>,
    issuer: &str,
    resource: &Option<ResourceMetadata>,
) -> Progress {
    let done = |issuer, is_assumed| {
        Progress::Done(Ok(Box::new(Discovered {
            resource: resource.clone(),
            issuer,
            is_assumed,
        })))
    };
    match searched {
        Searched::Fetch(fetch) => Progress::Fetch(fetch),
        Searched::Found(metadata) => done(metadata, false),
        Searched::Absent(_) if resource.is_none() => done(IssuerMetadata::assumed(issuer), true),
        Searched::Absent(error) | Searched::Failed(error) => Progress::Done(Err(error)),
    }
}
