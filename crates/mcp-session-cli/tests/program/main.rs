//! The program, run as its users run it.

mod inspect;
mod support;
