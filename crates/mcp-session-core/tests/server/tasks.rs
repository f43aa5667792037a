//! The table of tasks: its time, its memory and its stored form.

use mcp_session_core::Json;
use mcp_session_core::cluster::{Answer, Claim, Operation, Verdict, Write};
use mcp_session_core::server::{Call, Edit, Reply};
use mcp_session_core::tasks::{
    CallKey, Event, Place, Request, Returned, Served, TaskId, TaskSettings, Tasks,
};
use serde_json::{Value, json};
use testkit::{rpc, tasks};

use crate::world::{TICK, World, seconds};

/// A working task, and the same once it has completed, each on a line.
const GOLDEN: &[u8] = include_bytes!("../golden/tasks.v1");

/// A table, and a server whose only job is to make the calls and requests for it.
struct Table {
    world: World,
    tasks: Tasks,
}

impl Table {
    fn new(bytes: usize, is_stored: bool) -> Self {
        let mut world = World::with(|config| config.limits.message_bytes = 4 << 20);
        let mut settings = TaskSettings::default();
        settings.bytes = bytes;
        let gate = world.server.endpoint().gate().clone();
        let tasks = Tasks::new(settings, gate, [2; 32], is_stored);
        Self { world, tasks }
    }

    fn call(&mut self, principal: &str) -> (CallKey, Call) {
        let (_, call) = self
            .world
            .begin(tasks::call("slow", json!({})).by(principal));
        let key = CallKey {
            shard: 0,
            call: call.id(),
        };
        (key, call)
    }

    fn create(&mut self, principal: &str) -> (TaskId, CallKey, Call) {
        let (key, call) = self.call(principal);
        (self.tasks.create(self.world.now, key, &call), key, call)
    }

    fn complete(&mut self, id: TaskId, call: &Call, text: String) {
        let now = self.world.now;
        let returned = Returned::new(
            now,
            self.world.server.endpoint().gate(),
            call,
            Ok(Reply::text(text)),
        );
        assert!(self.tasks.handle_return(now, id, returned).is_none());
    }

    fn completed(&mut self, principal: &str, len: usize) -> TaskId {
        let (id, _, call) = self.create(principal);
        self.complete(id, &call, "x".repeat(len));
        id
    }

    fn report(&mut self, key: CallKey, step: u32, message: &str) {
        let params = format!(r#"{{"message":"{message}","progress":{step},"progressToken":"t"}}"#);
        let text =
            format!(r#"{{"jsonrpc":"2.0","method":"notifications/progress","params":{params}}}"#);
        self.tasks
            .handle_report(self.world.now, key, Json::new(&text).unwrap());
    }

    /// The result of `tasks/get`, or `null` if the task is not there.
    fn get_since(&mut self, id: TaskId, principal: &str, seen: Option<u64>) -> Value {
        let action = json!({ "Get": { "seen": seen, "waits": false } });
        let request =
            json!({ "task_id": id.to_string(), "principal": principal, "action": action });
        let request: Request = serde_json::from_value(request).unwrap();
        match self.tasks.serve(self.world.now, &request) {
            Served::Task(task) => json!(task),
            _ => Value::Null,
        }
    }

    fn get(&mut self, id: TaskId, principal: &str) -> Value {
        self.get_since(id, principal, None)
    }

    fn events(&mut self) -> Vec<Event> {
        let all = std::iter::from_fn(|| self.tasks.poll_event());
        all.filter(|event| !matches!(event, Event::Changed(_)))
            .collect()
    }

    fn commit(&mut self, verdict: Verdict) -> Write {
        let Some(Operation::Commit(writes)) = self.tasks.poll_operation() else {
            panic!("there is nothing to write");
        };
        self.tasks
            .handle_answer(self.world.now, Answer::Committed(vec![verdict]));
        writes[0].clone()
    }

    fn claim(&mut self, id: TaskId, claim: Claim) {
        assert_eq!(
            self.tasks.poll_operation(),
            Some(Operation::Claim(vec![id.key()]))
        );
        self.tasks
            .handle_answer(self.world.now, Answer::Claimed(vec![claim]));
    }
}

fn granted(bytes: &[u8]) -> Claim {
    Claim::Granted {
        token: 1,
        sequence: 1,
        bytes: bytes.into(),
    }
}

#[test]
fn a_call_becomes_a_task_after_a_second_unless_it_has_returned() {
    let mut table = Table::new(usize::MAX, false);
    let start = table.world.now;
    let [(quick, quick_call), (slow, slow_call)] = [table.call("a"), table.call("a")];
    table.tasks.watch(start, quick, &quick_call);
    table.tasks.watch(start, slow, &slow_call);
    assert_eq!(table.tasks.deadline(), start + seconds(1));
    table.tasks.handle_timeout(start + (seconds(1) - TICK));
    assert_eq!(table.tasks.task_of(start, quick), None);
    table.tasks.handle_timeout(start + seconds(1));
    assert!(matches!(table.events()[..], [Event::Created(key, _)] if key == slow));
    assert_eq!(table.tasks.count(), 1);
}

#[test]
fn a_task_lasts_as_long_as_it_says_and_a_running_one_as_long_as_it_is_asked_for() {
    let mut table = Table::new(usize::MAX, false);
    let start = table.world.now;
    let ended = table.completed("a", 1);
    let (running, key, _) = table.create("a");
    assert_eq!(table.get(ended, "a")["ttlMs"], 3_600_000);
    assert_eq!(
        table.get(ended, "a")["createdAt"],
        "2027-01-15T08:00:00.000Z"
    );
    table.events();

    table.world.now = start + (seconds(3600) - TICK);
    assert_eq!(table.get(ended, "a")["status"], "completed");
    assert_eq!(table.get(running, "a")["ttlMs"], 7_199_999);
    table.world.now = start + seconds(3600);
    assert_eq!(table.get(ended, "a"), Value::Null);

    table.tasks.handle_timeout(start + seconds(7200));
    assert!(matches!(table.events().last(), Some(&Event::Unwanted(call)) if call == key));
    assert_eq!((table.tasks.count(), table.tasks.bytes()), (0, 0));
}

#[test]
fn the_heaviest_holder_pays_for_memory_and_first_with_what_it_has_fetched() {
    let mut table = Table::new(100_000, false);
    let light = table.completed("light", 10_000);
    table.get(light, "light");
    let (running, ..) = table.create("hog");
    let [unread, fetched] = [
        table.completed("hog", 30_000),
        table.completed("hog", 30_000),
    ];
    table.get(fetched, "hog");
    table.events();

    table.world.now = table.world.now + TICK;
    table.completed("hog", 30_000);
    assert_eq!(table.get(fetched, "hog"), Value::Null);
    assert!(
        !table
            .events()
            .iter()
            .any(|event| matches!(event, Event::Evicted(_)))
    );

    table.completed("hog", 30_000);
    assert!(
        table
            .events()
            .iter()
            .any(|event| matches!(event, Event::Evicted(id) if *id == unread))
    );
    assert_eq!(table.get(running, "hog")["status"], "working");
    assert_eq!(table.get(light, "light")["status"], "completed");
    assert!(table.tasks.bytes() <= 100_000);
}

#[test]
fn notifications_come_again_until_they_are_seen_and_a_loss_is_reported() {
    let mut table = Table::new(usize::MAX, false);
    let (id, key, _) = table.create("a");
    let news = |table: &mut Table, seen| {
        table.get_since(id, "a", Some(seen))["_meta"]["mcp-session/news"].take()
    };
    table.report(key, 1, "one");
    table.report(key, 2, "two");
    let first = news(&mut table, 1);
    assert_eq!(first["notifications"].as_array().unwrap().len(), 2);
    assert_eq!(news(&mut table, 1), first);
    assert_eq!(news(&mut table, 3), json!({ "revision": 3 }));

    for step in 3..=30 {
        table.report(key, step, &"é".repeat(50_000));
    }
    let late = news(&mut table, 3);
    assert_eq!(late["gap"], true);
    assert_eq!(
        late["notifications"].as_array().unwrap().last().unwrap()["params"]["progress"],
        30
    );
    assert_eq!(table.get(id, "a")["statusMessage"], "é".repeat(512));
    assert!(table.tasks.bytes() < 2 << 20);
}

#[test]
fn a_result_that_would_not_fit_in_a_response_fails_its_task() {
    let mut table = Table::new(usize::MAX, false);
    let id = table.completed("a", (4 << 20) - 1000);
    let task = table.get(id, "a");
    assert!(
        task["error"]["message"]
            .as_str()
            .unwrap()
            .contains("message_bytes")
    );
}

#[test]
fn neither_an_id_nor_an_outcome_is_shown_before_it_is_stored() {
    let mut table = Table::new(usize::MAX, true);
    let (id, key, call) = table.create("alice");
    assert!(table.events().is_empty());
    let working = table.commit(Verdict::Stored);
    assert!(matches!(table.events()[..], [Event::Created(..)]));

    table.report(key, 1, "one");
    table.complete(id, &call, "done".into());
    assert_eq!(table.get(id, "alice")["status"], "working");
    let completed = table.commit(Verdict::Stored);
    assert_eq!(table.get(id, "alice")["status"], "completed");
    assert!(completed.release && !working.release && !completed.has_events());

    let (Edit::Replace(working), Edit::Replace(completed)) = (working.edit, completed.edit) else {
        panic!("each write has the whole task");
    };
    let written = [working, completed].join(&b'\n');
    if std::env::var_os("WRITE_GOLDEN").is_some() {
        std::fs::write("tests/golden/tasks.v1", &written).unwrap();
    }
    assert_eq!(
        written.escape_ascii().to_string(),
        GOLDEN.escape_ascii().to_string()
    );
}

#[test]
fn stored_tasks_of_the_first_format_open_and_others_are_left_alone() {
    let lines: Vec<_> = GOLDEN.split(|&byte| byte == b'\n').collect();
    let id = TaskId::parse("00000000-0000-0000-0000-000000000001").unwrap();
    let open = |bytes: &[u8]| {
        let mut table = Table::new(usize::MAX, true);
        assert!(table.tasks.locate(id));
        table.claim(id, granted(bytes));
        let write = table.commit(Verdict::Stored);
        assert!(write.release);
        (table, write.edit)
    };

    let (mut table, edit) = open(lines[0]);
    assert!(matches!(edit, Edit::Replace(_)));
    assert!(
        table.get(id, "alice")["error"]["message"]
            .as_str()
            .unwrap()
            .contains("restarted")
    );

    let (mut table, edit) = open(lines[1]);
    assert_eq!(edit, Edit::Keep);
    assert_eq!(rpc::text_of(&table.get(id, "alice")), "done");
    assert_eq!(table.get(id, "bob"), Value::Null);

    let later_format = [&[0x82], &lines[1][1..]].concat();
    for unreadable in [&later_format, &lines[1][..40], &[]] {
        let (mut table, edit) = open(unreadable);
        assert_eq!(edit, Edit::Keep);
        assert!(matches!(
            table.events()[..],
            [Event::Located(_, Place::Unreadable)]
        ));
    }
}

#[test]
fn a_task_that_the_store_has_lost_is_stored_again_with_its_outcome() {
    let mut table = Table::new(usize::MAX, true);
    let (id, _, call) = table.create("a");
    table.commit(Verdict::Stored);
    table.complete(id, &call, "done".into());
    table.commit(Verdict::Fenced);
    table.claim(id, Claim::Absent);
    let again = table.commit(Verdict::Stored);
    assert_eq!((again.token, again.sequence), (0, 1));
    assert_eq!(rpc::text_of(&table.get(id, "a")), "done");
}
