//! The findings of one run, as text or as JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::finding::{Check, Finding, Level};
use super::secrets::Secrets;

const WIDTH: usize = 100;
const LONGEST_EVIDENCE: usize = 400;

/// The findings so far.
#[derive(Default)]
pub(super) struct Findings(BTreeMap<Check, Finding>);

impl Findings {
    /// Records a finding, unless the check already has one that is at least as serious.
    pub(super) fn add(&mut self, check: Check, finding: Finding) {
        if self.level(check) < Some(finding.level) {
            self.0.insert(check, finding);
        }
    }

    pub(super) fn replace(&mut self, check: Check, finding: Finding) {
        self.0.insert(check, finding);
    }

    /// Skips every check that has no finding yet.
    pub(super) fn skip_the_rest(&mut self, why: &str) {
        for (check, _) in Check::ALL {
            self.add(check, Finding::skipped(why));
        }
    }

    pub(super) fn level(&self, check: Check) -> Option<Level> {
        self.0.get(&check).map(|finding| finding.level)
    }

    pub(super) fn is_fault(&self, check: Check) -> bool {
        self.level(check) == Some(Level::Fault)
    }

    pub(super) fn has_fault(&self) -> bool {
        self.0.keys().any(|&check| self.is_fault(check))
    }

    /// Whether requests may fail to reach their session.
    pub(super) fn has_session_fault(&self) -> bool {
        self.is_fault(Check::Affinity) || self.is_fault(Check::SessionHeader)
    }

    pub(super) fn merge(&mut self, other: Self) {
        for (check, finding) in other.0 {
            self.add(check, finding);
        }
    }
}

/// Every check's finding, safe to publish.
#[derive(Serialize)]
pub(super) struct Report {
    url: String,
    requests: usize,
    findings: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

impl Report {
    pub(super) fn new(
        url: String,
        requests: usize,
        mut findings: Findings,
        secrets: &Secrets,
    ) -> Self {
        let mut entries = Vec::new();
        for (check, name) in Check::ALL {
            let did_not_run = || Finding::skipped("It did not run.");
            let mut finding = findings.0.remove(&check).unwrap_or_else(did_not_run);
            finding.message = secrets.scrub(&finding.message);
            finding.fix = secrets.scrub(&finding.fix);
            for evidence in &mut finding.evidence {
                // Cutting first could leave most of a secret, which would then not be recognised.
                evidence.request = shorten(secrets.scrub(&evidence.request));
                evidence.reply = shorten(secrets.scrub(&evidence.reply));
            }
            entries.push(Entry {
                check: name,
                finding,
            });
        }
        Self {
            url,
            requests,
            findings: entries,
        }
    }

    fn at(&self, level: Level) -> impl Iterator<Item = &Entry> {
        self.findings
            .iter()
            .filter(move |entry| entry.finding.level == level)
    }

    fn write_problems(&self, f: &mut fmt::Formatter<'_>, level: Level, label: &str) -> fmt::Result {
        for Entry { check, finding } in self.at(level) {
            write_wrapped(f, label, &format!("{check}: {}", finding.message))?;
            for evidence in &finding.evidence {
                write_wrapped(f, "       >", &evidence.request)?;
                write_wrapped(f, "       <", &evidence.reply)?;
            }
            write_wrapped(f, "     fix", &finding.fix)?;
            writeln!(f)?;
        }
        Ok(())
    }

    /// Checks that were skipped for one reason share a line.
    fn write_skipped(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups: Vec<(&str, Vec<&str>)> = Vec::new();
        for Entry { check, finding } in self.at(Level::Skipped) {
            match groups.iter_mut().find(|(why, _)| *why == finding.message) {
                Some((_, checks)) => checks.push(check),
                None => groups.push((&finding.message, vec![check])),
            }
        }
        for (why, checks) in groups {
            write_wrapped(f, "skipped", &format!("{}: {why}", checks.join(", ")))?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_problems(f, Level::Fault, "FAULT")?;
        self.write_problems(f, Level::Warning, "warning")?;
        let passed: Vec<_> = self.at(Level::Ok).map(|entry| entry.check).collect();
        if !passed.is_empty() {
            write_wrapped(f, "ok", &passed.join(", "))?;
        }
        self.write_skipped(f)?;
        write!(
            f,
            "\n{}: {} and {}, in {}.",
            self.url,
            counted(self.at(Level::Fault).count(), "fault"),
            counted(self.at(Level::Warning).count(), "warning"),
            counted(self.requests, "request"),
        )
    }
}

fn write_wrapped(f: &mut fmt::Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    let label = format!("{label:9}");
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(&label)
        .subsequent_indent("         ")
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .break_words(false);
    writeln!(f, "{}", textwrap::fill(text, options))
}

fn shorten(text: String) -> String {
    match text.char_indices().nth(LONGEST_EVIDENCE) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

pub(super) fn counted(count: usize, noun: &str) -> String {
    match count {
        1 => format!("1 {noun}"),
        _ => format!("{count} {noun}s"),
    }
}
