//! Sending the user to the authorization server, and getting the answer back.

use std::io;
use std::sync::Arc;

use futures_channel::oneshot;
use mcp_session_oauth::Error;
use mcp_session_oauth::client::Authorization;

use super::loopback::Loopback;
use super::{POLL_INTERVAL, sleep, wall_time, within};
use crate::runtime::{BoxFuture, Runtime};

pub(super) type Open = dyn Fn(&Authorization) -> io::Result<()> + Send + Sync;
pub(super) type Authorize = dyn Fn(Authorization) -> BoxFuture<io::Result<String>> + Send + Sync;

/// How logins reach the user.
#[derive(Clone)]
pub(super) struct Browser {
    pub(super) redirect_uri: Option<String>,
    pub(super) open: Arc<Open>,
    /// If the application has given this, it replaces both `open` and the loopback listener.
    pub(super) authorize: Option<Arc<Authorize>>,
}

/// One login, from when its redirect URI is known.
pub(super) enum Visit {
    Loopback(Loopback, Arc<Open>),
    Custom(String, Arc<Authorize>),
}

impl Default for Browser {
    fn default() -> Self {
        Self {
            redirect_uri: None,
            open: Arc::new(open_in_browser),
            authorize: None,
        }
    }
}

impl Browser {
    /// Gets ready for a login, at the `previous` redirect URI if that can be had.
    pub(super) fn prepare(&self, previous: Option<&str>) -> Result<Visit, Error> {
        let loopback = match (&self.redirect_uri, &self.authorize) {
            (Some(uri), Some(authorize)) => {
                return Ok(Visit::Custom(uri.clone(), authorize.clone()));
            }
            (Some(uri), None) => Loopback::bind_to(uri),
            (None, _) => match previous.map(Loopback::bind_to) {
                Some(Ok(loopback)) => Ok(loopback),
                _ => Loopback::bind_any(),
            },
        };
        let loopback = loopback.map_err(|error| {
            let place = self.redirect_uri.as_deref().unwrap_or("a loopback port");
            Error::Browser(format!("cannot listen at {place}: {error}"))
        })?;
        Ok(Visit::Loopback(loopback, self.open.clone()))
    }
}

impl Visit {
    pub(super) fn redirect_uri(&self) -> &str {
        match self {
            Self::Loopback(loopback, _) => loopback.redirect_uri(),
            Self::Custom(uri, _) => uri,
        }
    }

    /// Shows `login`, and gives the URL to which the browser is sent back.
    pub(super) async fn complete<R: Runtime>(
        self,
        runtime: &R,
        login: Authorization,
    ) -> Result<String, Error> {
        let time_left = login.deadline() - wall_time();
        let callback = async {
            match self {
                Self::Loopback(loopback, open) => {
                    await_callback(runtime, loopback, open, login).await
                }
                Self::Custom(_, authorize) => authorize(login).await,
            }
        };
        let callback = within(runtime, time_left, callback).await;
        let callback = callback.ok_or(Error::TimedOut)?;
        callback.map_err(|error| Error::Browser(error.to_string()))
    }
}

async fn await_callback(
    runtime: &impl Runtime,
    mut loopback: Loopback,
    open: Arc<Open>,
    login: Authorization,
) -> io::Result<String> {
    // Some ways of opening a page return only when the browser has closed.
    let (report, mut opened) = oneshot::channel();
    let shown = login.clone();
    std::thread::Builder::new().spawn(move || report.send(open(&shown)))?;
    loop {
        if let Some(callback) = loopback.poll_callback(&login) {
            return Ok(callback);
        }
        if let Ok(Some(Err(error))) = opened.try_recv() {
            return Err(error);
        }
        sleep(runtime, POLL_INTERVAL).await;
    }
}

/// Opens the login in the user's browser, or in the one that `BROWSER` names, unless an earlier process has
/// done so. No shell sees the URL.
pub fn open_in_browser(login: &Authorization) -> io::Result<()> {
    if login.is_resumed() {
        return Ok(());
    }
    webbrowser::open(login.url().as_str()).map_err(|error| {
        io::Error::other(format!(
            "no browser opens ({error}); set BROWSER, or log in beforehand"
        ))
    })
}
