//! The program, run as its users run it.

mod bridge;
mod child;
#[cfg(unix)]
mod children;
mod config;
mod connect;
mod doctor;
mod inspect;
mod relay;
mod safety;
mod support;
mod tasks;
