//! What the protocol layer has to say: outputs for the application, and directives for the transport.

use std::collections::{BTreeSet, VecDeque};

use crate::client::transport::{Directive, Outgoing, Serial};
use crate::client::{Event, Output};

#[derive(Debug, Default)]
pub(super) struct Outbox {
    last_serial: Serial,
    outputs: VecDeque<Output>,
    directives: VecDeque<Directive>,
    /// The answers to the server that the transport has yet to deliver.
    answers: BTreeSet<Serial>,
}

impl Outbox {
    pub(super) fn last_serial(&self) -> Serial {
        self.last_serial
    }

    pub(super) fn next_serial(&mut self) -> Serial {
        self.last_serial += 1;
        self.last_serial
    }

    pub(super) fn continue_after(&mut self, serial: Serial) {
        self.last_serial = serial;
    }

    pub(super) fn output(&mut self, output: Output) {
        self.outputs.push_back(output);
    }

    pub(super) fn event(&mut self, event: Event) {
        self.output(Output::Event(event));
    }

    pub(super) fn direct(&mut self, directive: Directive) {
        self.directives.push_back(directive);
    }

    pub(super) fn send_answer(&mut self, body: Vec<u8>) {
        let serial = self.next_serial();
        self.answers.insert(serial);
        self.direct(Directive::Send(serial, Outgoing::control(body)));
    }

    /// The transport is done with the message `serial`, which may be an answer.
    pub(super) fn forget_answer(&mut self, serial: Serial) {
        self.answers.remove(&serial);
    }

    pub(super) fn undelivered_answers(&self) -> usize {
        self.answers.len()
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter()
    }

    pub(super) fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub(super) fn poll_directive(&mut self) -> Option<Directive> {
        self.directives.pop_front()
    }
}
