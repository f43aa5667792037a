//! A Valkey Cluster of a test's own.

use crate::valkey::free_port;
use crate::{Valkey, eventually};

const SLOTS: [(u16, u16); 3] = [(0, 5460), (5461, 10_922), (10_923, 16_383)];

/// Three primaries. However slow the machine is, it fails over only when it is told to.
#[derive(Debug)]
pub struct ValkeyCluster {
    primaries: [Valkey; 3],
}

fn start_member() -> Valkey {
    Valkey::start_with(&[
        "--cluster-enabled",
        "yes",
        "--cluster-port",
        &free_port().to_string(),
        "--repl-diskless-sync-delay",
        "0",
        "--cluster-node-timeout",
        "600000",
        "--cluster-ping-interval",
        "200",
    ])
}

fn id(member: &Valkey) -> String {
    member.strings("CLUSTER MYID").remove(0)
}

fn introduce(member: &Valkey, other: &Valkey) {
    let bus_port = other.strings("CONFIG GET cluster-port").remove(1);
    member.command(&format!(
        "CLUSTER MEET 127.0.0.1 {} {bus_port}",
        other.port()
    ));
    eventually(|| {
        member.command("CLUSTER NODES").contains(&id(other))
            && other.command("CLUSTER NODES").contains(&id(member))
    });
}

impl ValkeyCluster {
    pub fn start() -> Self {
        let primaries = [(); 3].map(|()| start_member());
        for (index, primary) in primaries.iter().enumerate() {
            let (first, last) = SLOTS[index];
            primary.command(&format!("CLUSTER ADDSLOTSRANGE {first} {last}"));
            primary.command(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for index in 0..3 {
            introduce(&primaries[index], &primaries[(index + 1) % 3]);
        }
        let is_up = |primary: &Valkey| primary.command("CLUSTER INFO").contains("cluster_state:ok");
        eventually(|| primaries.iter().all(is_up));
        Self { primaries }
    }

    /// The first primary's.
    pub fn url(&self) -> String {
        self.primaries[0].url()
    }

    pub fn primaries(&self) -> &[Valkey; 3] {
        &self.primaries
    }

    /// Starts a replica of a primary, and waits until it is in step.
    pub fn add_replica(&self, index: usize) -> Valkey {
        let replica = start_member();
        for primary in &self.primaries {
            introduce(&replica, primary);
        }
        replica.command(&format!("CLUSTER REPLICATE {}", id(&self.primaries[index])));
        eventually(|| {
            replica
                .command("INFO replication")
                .contains("master_link_status:up")
        });
        replica
    }

    /// Kills a primary, and has its replica take over.
    pub fn fail_over(&mut self, index: usize, replica: Valkey) {
        self.primaries[index] = replica;
        self.primaries[index].command("CLUSTER FAILOVER TAKEOVER");
        let port = format!(":{}\r\n", self.primaries[index].port());
        let agrees = |primary: &Valkey| primary.command("CLUSTER SLOTS").contains(&port);
        eventually(|| self.primaries.iter().all(agrees));
    }

    /// Moves the slot of a key or channel, for the first time, to the next primary. `meanwhile` runs twice
    /// while the slot migrates: with `false` before its keys move, and with `true` after.
    pub fn move_slot_of(&self, key: &str, mut meanwhile: impl FnMut(bool)) {
        let slot = self.primaries[0].number(&format!("CLUSTER KEYSLOT {key}"));
        let index = SLOTS.partition_point(|&(_, last)| i64::from(last) < slot);
        let source = &self.primaries[index];
        let target = &self.primaries[(index + 1) % 3];
        let set_slot = |member: &Valkey, state: &str, other: &Valkey| {
            let reply = member.command(&format!("CLUSTER SETSLOT {slot} {state} {}", id(other)));
            assert!(reply.starts_with("+OK"), "{reply}");
        };
        set_slot(target, "IMPORTING", source);
        set_slot(source, "MIGRATING", target);
        meanwhile(false);
        for key in source.strings(&format!("CLUSTER GETKEYSINSLOT {slot} 1000")) {
            source.command(&format!(
                "MIGRATE 127.0.0.1 {} {key} 0 60000",
                target.port()
            ));
        }
        meanwhile(true);
        set_slot(target, "NODE", target);
        set_slot(source, "NODE", target);
    }
}
