//! The client's flows, against a scripted authorization server.

mod discovery;
mod login;
mod refresh;
mod world;
