//! Warns of the server's settings that lose sessions.

use std::collections::{BTreeSet, HashMap};

use super::command::Command;
use super::servers::Servers;

pub(super) fn warn_of_unsafe_settings(servers: &mut Servers) {
    let mut warnings = BTreeSet::new();
    for slot in servers.slot_of_each_primary().unwrap_or_default() {
        // An ACL may forbid either command, and hosted servers often have no `CONFIG`.
        let info = match servers.run_one::<String>(Command::for_slot(slot, &["INFO"])) {
            Ok(info) => info,
            Err(error) => {
                return tracing::info!(%error, "cannot check Valkey's settings: allow `INFO`");
            }
        };
        let sync = Command::for_slot(slot, &["CONFIG", "GET", "appendfsync"]);
        let sync: Vec<String> = servers.run_one(sync).unwrap_or_default();
        let mut settings: HashMap<_, _> = info
            .lines()
            .filter_map(|line| line.split_once(':'))
            .collect();
        if let [name, value] = &sync[..] {
            settings.insert(name, value);
        }
        warnings.extend(warnings_for(&settings));
    }
    for warning in warnings {
        tracing::warn!("{warning}");
    }
}

fn warnings_for(settings: &HashMap<&str, &str>) -> Vec<&'static str> {
    let get = |name| settings.get(name).copied();
    let mut warnings = Vec::new();
    if get("aof_enabled") == Some("0") {
        warnings.push(
            "if Valkey restarts, it loses the sessions that no node has in memory: set `appendonly yes`",
        );
    } else if get("appendfsync").is_some_and(|sync| sync != "always") {
        warnings.push(
            "if Valkey's machine crashes, it can lose events that clients have seen: set `appendfsync always`",
        );
    }
    if get("maxmemory").is_some_and(|bytes| bytes != "0") {
        warnings.extend(match get("maxmemory_policy") {
            Some("volatile-lru") | None => None,
            Some("noeviction") => Some(
                "once Valkey is full, every session gets 503: set `maxmemory-policy volatile-lru`",
            ),
            Some(_) => Some(
                "once Valkey is full, it can evict leases or sessions in use: set `maxmemory-policy volatile-lru`",
            ),
        });
    }
    warnings
}
