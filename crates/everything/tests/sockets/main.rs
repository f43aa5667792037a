//! The server over real sockets. Each case is written once, and runs on every host that it applies to.

mod buffering;
mod connections;
mod handlers;
mod hooks;
mod host;
mod process;
mod resources_and_prompts;
mod resume;
mod router;
mod stopped;
mod stress;
#[cfg(feature = "tasks")]
mod tasks;
mod threads;
mod turns;
#[cfg(unix)]
mod unix;
mod watching;
#[cfg(feature = "websocket")]
mod websocket;
mod wire;

/// Makes a test of each listed function, for each listed host.
macro_rules! on_hosts {
    ($hosts:tt: $($case:ident),+ $(,)?) => { $(on_hosts!(@case $case $hosts);)+ };
    (@case $case:ident [$($(#[$condition:meta])* $host:ident),+]) => {
        mod $case {
            $(
                $(#[$condition])*
                #[test]
                fn $host() {
                    super::$case(crate::host::Host::$host());
                }
            )+
        }
    };
}
use on_hosts;
