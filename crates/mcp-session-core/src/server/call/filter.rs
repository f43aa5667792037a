//! The wire form of what a 2026-07-28 subscription watches.

use serde::{Deserialize, Serialize};

use crate::server::Change;

/// `params.notifications` of `subscriptions/listen`, and of its acknowledgement.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    #[serde(skip_serializing_if = "Option::is_none")]
    tools_list_changed: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompts_list_changed: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resources_list_changed: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource_subscriptions: Option<Vec<String>>,
}

impl Filter {
    pub(super) fn of(changes: &[Change]) -> Self {
        let mut filter = Self::default();
        for change in changes {
            match change {
                Change::Tools => filter.tools_list_changed = Some(true),
                Change::Prompts => filter.prompts_list_changed = Some(true),
                Change::Resources => filter.resources_list_changed = Some(true),
                Change::Resource(uri) => {
                    let uris = filter.resource_subscriptions.get_or_insert_default();
                    uris.push(uri.clone());
                }
            }
        }
        filter
    }

    pub(super) fn into_changes(self) -> Vec<Change> {
        let lists = [
            (self.tools_list_changed, Change::Tools),
            (self.prompts_list_changed, Change::Prompts),
            (self.resources_list_changed, Change::Resources),
        ];
        let mut changes = Vec::new();
        for (flag, list) in lists {
            if flag == Some(true) {
                changes.push(list);
            }
        }
        let uris = self.resource_subscriptions.unwrap_or_default();
        changes.extend(uris.into_iter().map(Change::Resource));
        changes
    }
}
