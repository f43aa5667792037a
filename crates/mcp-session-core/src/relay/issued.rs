//! The `requestState`s and tasks that a 2026-07-28 server has issued. Another process may not know them.
//!
//! Each is remembered by its [`checksum`].

use std::collections::{BTreeSet, VecDeque};

use super::JsonText;
use super::calls::{Kind, checksum};
use crate::task_status::{self, Status};
use crate::{Json, RpcError};

/// How many of each are remembered.
const REMEMBERED: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Issued {
    /// States and task IDs, newest first.
    recent: VecDeque<u32>,
    /// The tasks whose end their client has not seen.
    open_tasks: BTreeSet<u32>,
}

impl Issued {
    pub(super) fn contains(&self, state_or_task: Json<'_>) -> bool {
        let sum = checksum(state_or_task);
        self.open_tasks.contains(&sum) || self.recent.contains(&sum)
    }

    pub(super) fn has_open_task(&self) -> bool {
        !self.open_tasks.is_empty()
    }

    /// Takes the server's answer to a request of this kind.
    pub(super) fn learn(&mut self, kind: Kind, outcome: &Result<Json<'_>, JsonText>) {
        match (kind, outcome) {
            (Kind::TakesInput(_), Ok(result)) => {
                if let Some(state) = result.get("requestState") {
                    self.remember(checksum(state));
                } else if let Some(task) = result.get("taskId") {
                    self.open(checksum(task));
                }
            }
            (Kind::GetTask(task), Ok(result)) if has_ended(*result) => self.close(task),
            (Kind::GetTask(task), Err(error)) if is_unknown_task(error.json()) => self.close(task),
            (Kind::CancelTask(task), Ok(_)) => self.close(task),
            _ => {}
        }
    }

    /// Takes a notification that a subscription's client is sent.
    pub(super) fn learn_from_notification(&mut self, method: &str, params: Json<'_>) {
        if method == task_status::NOTIFICATION
            && has_ended(params)
            && let Some(task) = params.get("taskId")
        {
            self.close(checksum(task));
        }
    }

    fn open(&mut self, task: u32) {
        if self.open_tasks.len() < REMEMBERED {
            self.open_tasks.insert(task);
        } else {
            self.remember(task);
        }
    }

    fn close(&mut self, task: u32) {
        if self.open_tasks.remove(&task) {
            self.remember(task);
        }
    }

    fn remember(&mut self, sum: u32) {
        self.recent.truncate(REMEMBERED - 1);
        self.recent.push_front(sum);
    }
}

fn has_ended(task: Json<'_>) -> bool {
    let status = task.get("status").and_then(|status| status.parse().ok());
    status.is_some_and(Status::is_final)
}

fn is_unknown_task(error: Json<'_>) -> bool {
    let code = error.get("code").and_then(|code| code.parse().ok());
    code == Some(RpcError::INVALID_PARAMS)
}
