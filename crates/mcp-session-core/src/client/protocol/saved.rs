//! The protocol layer's part of saving and restoring a client.

use super::Protocol;
use super::call::{Call, CallState, Role};
use super::questions::AnswerTo;
use super::session::State;
use super::subscriber::Subscriber;
use super::tool_state::ToolState;
use crate::client::saved::{RestoredSession, SavedProtocol, SavedSettings};
use crate::client::transport::Serial;
use crate::client::{CallId, Error, Output, Request, Subscription, Unread};

impl Protocol {
    pub(in crate::client) fn save(&self, mut unread: Vec<Unread>) -> Option<SavedProtocol> {
        if self.is_closed() {
            return None;
        }
        unread.extend(self.outbox.outputs().filter_map(Unread::new));
        let mut calls = Vec::new();
        let mut tool_has_run = self.tool_state.tool_has_run();
        #[cfg_attr(not(feature = "tasks"), expect(unused_mut))]
        let mut tasks = Vec::new();
        for (id, call) in self.calls.iter() {
            #[cfg(feature = "tasks")]
            if let Some(task) = self.save_task(id, call) {
                tasks.push(task);
                continue;
            }
            match call.state() {
                _ if call.role() != Role::Application => {}
                CallState::InFlight(serial) => {
                    tool_has_run |= call.session().is_some();
                    calls.push((id, Some(serial)));
                }
                _ => calls.push((id, None)),
            }
        }
        Some(SavedProtocol {
            server: self.server()?.clone(),
            in_session: self.is_in_session(),
            last_serial: self.outbox.last_serial(),
            calls,
            tasks,
            questions: self.questions.requests(),
            subscription: self.subscriber.wanted().clone(),
            unread,
            settings: SavedSettings {
                tool_has_run,
                has_unreported_loss: self.tool_state.has_unreported_loss(),
                log_level: self.encoder.requested_level().map(String::from),
                requested_uris: self.subscriber.requested_uris().clone(),
            },
        })
    }

    /// Returns the calls that will finish, and the session if it still stands.
    pub(in crate::client) fn restore(
        &mut self,
        saved: SavedProtocol,
    ) -> (Vec<CallId>, Option<RestoredSession>) {
        // The saved client may have gone on to use more IDs, and a session must not see one twice.
        let skipped = (1 << 24) + u64::from(u16::from_le_bytes(self.clock.random())) * 256;
        self.outbox
            .continue_after(saved.last_serial % (1 << 52) + skipped);
        self.server = Some(saved.server.clone());
        self.has_connected = true;
        self.restore_settings(saved.settings, saved.subscription);

        self.outbox.output(Output::Connected);
        let mut ids: Vec<_> = saved.calls.iter().map(|(id, _)| *id).collect();
        for output in saved.unread.into_iter().map(Unread::into_output) {
            if let Output::Finished(id, _) = output {
                ids.push(id);
            }
            self.outbox.output(output);
        }
        for task in saved.tasks {
            ids.push(task.call);
            #[cfg(feature = "tasks")]
            self.restore_task(task);
            #[cfg(not(feature = "tasks"))]
            self.restore_call(task.call, None);
        }
        ids.sort_unstable();

        let mut requests = Vec::new();
        for (id, serial) in saved.calls {
            let serial = if saved.in_session { serial } else { None };
            self.restore_call(id, serial);
            requests.extend(serial);
        }
        if !saved.in_session {
            self.tool_state.lose_session();
            self.open();
            return (ids, None);
        }
        self.state = State::Ready {
            since: self.clock.now(),
        };
        for (id, request) in saved.questions {
            self.questions
                .ask(request, AnswerTo::request(id), &mut self.outbox);
        }
        self.subscribe_anew();
        self.make_progress();
        let session = RestoredSession {
            dialect: saved.server.dialect(),
            version: saved.server.version(),
            listens: self.listens(),
            requests,
        };
        (ids, Some(session))
    }

    fn restore_settings(&mut self, settings: SavedSettings, wanted: Subscription) {
        self.subscriber =
            Subscriber::restored(wanted, settings.requested_uris, self.is_stateless());
        if self.guards_tool_state() {
            self.tool_state =
                ToolState::restored(settings.tool_has_run, settings.has_unreported_loss);
        }
        if let Some(level) = settings.log_level {
            self.encoder.set_requested_level(level);
        }
    }

    fn restore_call(&mut self, id: CallId, serial: Option<Serial>) {
        let Some(serial) = serial else {
            let error = Error::OutcomeUnknown("the client restarted".into());
            return self.outbox.output(Output::Finished(id, Err(error)));
        };
        // The request itself is never sent again, so only its wish for progress matters.
        let request = Request::default().with_progress();
        let call = Call::new(request, Role::Application, &self.config, &mut self.clock);
        self.calls.insert(id, call);
        self.calls.send(id, serial, None);
    }
}
