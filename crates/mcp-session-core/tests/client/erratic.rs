//! A server that does anything at any time, from a seed.

use std::collections::BTreeSet;

use crate::wire::*;

struct Dice(u64);

impl Dice {
    fn roll(&mut self, sides: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % sides
    }
}

/// Says whether the reaction shows that the request did not run.
fn react(wire: &mut Wire, dice: &mut Dice, to: &Sent, about: &Sent, legacy: bool) -> bool {
    let result = json!({"protocolVersion": "2025-11-25", "capabilities": {"logging": {}}});
    let id = dice.roll(1000).to_string();
    match dice.roll(24) {
        0 => wire.cut(to),
        1 => wire.raw(to, "\r\nnonsense\r\n"),
        2 | 3 => {
            let status = [204, 307, 400, 401, 404, 404, 405, 410, 429, 503][dice.roll(10)];
            wire.reply(to, status, "Location: /a/mcp\r\n", "");
            return matches!(status, 307 | 401 | 404);
        }
        _ if to.line.starts_with("POST /a/mcp") && legacy => wire.reply(to, 405, "", ""),
        _ if to.line.starts_with("POST /a/messages") => wire.reply(to, 202, "", ""),
        4..=14 if to.line.starts_with("POST") => {
            let session = if dice.roll(8) > 0 {
                format!("Mcp-Session-Id: {id}\r\n")
            } else {
                String::new()
            };
            let discovery =
                json!({"supportedVersions": (["2026-07-28", "2025-11-25"][..dice.roll(3)])});
            let is_probe = to.body["method"] == "server/discover";
            wire.reply(
                to,
                200,
                &session,
                to.result(if is_probe { discovery } else { result }),
            );
        }
        _ => {
            wire.stream(to, "");
            let cursor = if dice.roll(4) > 0 { id.as_str() } else { "" };
            wire.chunk(
                to,
                format!(
                    "id: {cursor}\nevent: endpoint\ndata: messages?s={}\n\n",
                    dice.roll(5) / 4
                ),
            );
            if dice.roll(2) == 0 {
                wire.event(to, cursor, about.result(result));
            }
        }
    }
    false
}

#[test]
fn every_call_ends_once_and_is_sent_again_only_after_a_refusal() {
    let mut results = 0;
    for seed in 0..600 {
        let mut dice = Dice(seed);
        let legacy = seed % 3 == 0;
        let mut config = config(|it| {
            (it.listen, it.max_in_flight, it.asks_for_tokens) = (true, 4, seed % 2 == 0)
        });
        config.log_level = (seed % 5 < 2).then_some(mcp_session_core::LogLevel::Info);
        let mut wire = Wire::new(config);
        let (mut calls, mut answered, mut maybe_run) =
            (Vec::new(), Vec::<Sent>::new(), BTreeSet::new());
        for step in 0..150 {
            wire.pump();
            let old = answered
                .len()
                .checked_sub(1 + dice.roll(6))
                .map(|at| &answered[at]);
            match (dice.roll(20), old) {
                (0..=2, _) => calls.push(wire.client.call(
                    Request::tool("work", json!({"n": step})).with_progress(),
                    wire.now,
                )),
                (3, _) => wire.wait(ms([50, 300, 3000, 50_000][dice.roll(4)])),
                (4, _) if !calls.is_empty() => {
                    wire.client.cancel(calls[dice.roll(calls.len())], wire.now)
                }
                (5, _) => wire.client.set_token(Ok(Some(Token::new("t"))), wire.now),
                (6, _) => wire.refuses = dice.roll(6) == 0,
                (7, _) => calls.push(wire.client.subscribe(
                    Subscription {
                        uris: vec![step.to_string()],
                        ..Default::default()
                    },
                    wire.now,
                )),
                (8, Some(old)) => wire.cut(old),
                (9..=11, Some(old)) => {
                    let message = match dice.roll(6) {
                        0 => old.progress(1),
                        1 => json!({"jsonrpc": "2.0", "id": step, "method": "ping"}),
                        _ => old.result(
                            json!({"protocolVersion": "2024-11-05", "capabilities": {"logging": {}}}),
                        ),
                    };
                    let stream = answered
                        .iter()
                        .rfind(|it| it.line.starts_with("GET"))
                        .filter(|_| legacy);
                    wire.event(stream.unwrap_or(old), "e", message);
                }
                _ => {
                    let Some(sent) = wire.sent.pop_front() else {
                        continue;
                    };
                    let call = sent.body["params"]["arguments"]["n"].as_u64();
                    assert!(
                        call.is_none_or(|n| maybe_run.insert(n)),
                        "seed {seed}: sent twice: {sent:?}"
                    );
                    if react(&mut wire, &mut dice, &sent, old.unwrap_or(&sent), legacy) {
                        call.map(|n| maybe_run.remove(&n));
                    }
                    answered.push(sent);
                }
            }
            if step % 25 == 0
                && let Some(saved) = wire.client.save(Vec::new())
            {
                let (client, calls) =
                    Client::restore(&saved, Config::default(), [3; 32], Time::EPOCH).unwrap();
                let mut restored = Wire::around(client);
                restored.wait(ms(61_000));
                assert!(
                    calls.iter().all(|call| restored.outcome(*call).is_some()),
                    "seed {seed}"
                );
            }
        }
        // Time-outs wait for as long as a token does.
        wire.client.set_token(Ok(None), wire.now);
        wire.wait(ms(200_000));
        for call in calls {
            results += u32::from(
                wire.outcome(call)
                    .unwrap_or_else(|| panic!("seed {seed}: {call:?} hangs"))
                    .is_ok(),
            );
        }
        wire.client.close(wire.now);
        wire.wait(ms(3000));
        assert_eq!(
            wire.outputs
                .iter()
                .filter(|it| matches!(it, Output::Closed(_)))
                .count(),
            1,
            "seed {seed}"
        );
        assert_eq!(
            (wire.open.len(), wire.client.deadline()),
            (0, None),
            "seed {seed}"
        );
    }
    assert!(
        results > 400,
        "only {results} calls got through, so little was tried"
    );
}
