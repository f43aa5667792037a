//! The results, as a Markdown table and as an SVG chart.

use std::collections::BTreeMap;

use crate::{
    rows::{Baseline, Metric, Row},
    server::Program,
};

pub struct Report {
    /// The machine and the settings.
    pub caption: String,
    pub programs: Vec<Program>,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub row: Row,
    /// The median of each program that ran; `None` if it failed in any round.
    pub figures: BTreeMap<Program, Option<f64>>,
}

impl Line {
    fn figure(&self, program: Program) -> Option<f64> {
        *self.figures.get(&program)?
    }

    fn unit(&self) -> &'static str {
        match self.row.workload.metric {
            Metric::Cpu { .. } | Metric::ValkeyCpu { .. } | Metric::ClientCpu { .. } => "µs CPU",
            Metric::MedianLatency | Metric::TailLatency => "µs",
            Metric::Rate { .. } => "a second",
            Metric::TakeOver | Metric::StartUp => "ms",
            Metric::Resident => "KiB",
            Metric::IdleMemory { .. } => "bytes",
        }
    }
}

impl Report {
    /// How many times cheaper mcp-session is than the row's baseline, and what that baseline is.
    fn ratio(&self, line: &Line) -> Option<(f64, &'static str)> {
        let peer = |peer: Program| Some((line.figure(peer)?, peer.name()));
        let (baseline, name) = match line.row.baseline {
            Baseline::Peer(program) => peer(program)?,
            Baseline::BetterPeer => [Program::Rmcp, Program::Turbomcp]
                .into_iter()
                .filter_map(peer)
                .min_by(|a, b| a.0.total_cmp(&b.0))?,
            Baseline::Row(name) => (
                self.lines
                    .iter()
                    .find(|other| other.row.name == name)?
                    .figure(Program::Ours)?,
                name,
            ),
        };
        Some((baseline / line.figure(line.row.programs[0])?, name))
    }

    fn verdict(&self, line: &Line) -> Option<&'static str> {
        // With one peer left out or failed, nobody knows which is the better.
        if let Baseline::BetterPeer = line.row.baseline {
            line.figure(Program::Rmcp)
                .and(line.figure(Program::Turbomcp))?;
        }
        Some(if self.ratio(line)?.0 >= line.row.target? {
            "met"
        } else {
            "**missed**"
        })
    }

    pub fn markdown(&self) -> String {
        let names: String = self
            .programs
            .iter()
            .map(|program| format!(" {} |", program.name()))
            .collect();
        let rules = "--:|".repeat(self.programs.len());
        let mut table = format!("| Workload | Unit |{names} Times cheaper | Target | Result |\n");
        table += &format!("|---|---|{rules}---|--:|---|\n");
        for line in &self.lines {
            let mut cells = vec![
                format!("{} (`{}`)", line.row.title, line.row.name),
                line.unit().into(),
            ];
            cells.extend(
                self.programs
                    .iter()
                    .map(|program| match line.figures.get(program) {
                        Some(figure) => figure.map_or("**failed**".into(), rounded),
                        None => String::new(),
                    }),
            );
            cells.extend(
                [
                    self.ratio(line)
                        .map(|(ratio, baseline)| format!("{ratio:.2} ({baseline})")),
                    line.row.target.map(|target| target.to_string()),
                    self.verdict(line).map(String::from),
                ]
                .map(Option::unwrap_or_default),
            );
            table += &format!("| {} |\n", cells.join(" | "));
        }
        format!("{table}\n{}\n", self.caption)
    }

    /// A panel of bars for each row, each on its own linear scale from zero.
    pub fn svg(&self) -> String {
        const COLUMNS: usize = 3;
        const WIDTH: usize = 320;
        let height = 40 + 18 * self.programs.len();
        let mut shapes = String::new();
        for (index, line) in self.lines.iter().enumerate() {
            let (left, top) = (16 + index % COLUMNS * WIDTH, 24 + index / COLUMNS * height);
            let (title, unit) = (line.row.title, line.unit());
            shapes += &format!("<g transform='translate({left} {top})'>\n");
            shapes += &format!("<text><tspan font-weight='bold'>{title}</tspan> ({unit})</text>\n");
            let bars = line
                .figures
                .iter()
                .filter_map(|(&program, &figure)| Some((program, figure?)));
            let longest = bars
                .clone()
                .map(|(_, figure)| figure)
                .fold(f64::MIN_POSITIVE, f64::max);
            for (place, (program, figure)) in bars.enumerate() {
                let (name, y, length) = (
                    program.name(),
                    8 + 18 * place,
                    figure.max(0.0) / longest * 160.0,
                );
                let colour = match program {
                    Program::Ours | Program::Small => "#0969da",
                    Program::Floor => "#d0d7de",
                    _ => "#8c959f",
                };
                shapes += &format!(
                    "<text y='{y}' dy='11'>{name}</text>\
                     <rect x='82' y='{y}' width='{length:.1}' height='14' fill='{colour}'/>\
                     <text x='{length:.1}' dx='87' y='{y}' dy='11'>{}</text>\n",
                    rounded(figure)
                );
            }
            shapes += "</g>\n";
        }
        let (width, bottom) = (
            16 + COLUMNS * WIDTH,
            24 + self.lines.len().div_ceil(COLUMNS) * height,
        );
        let caption = self.caption.replace('&', "&amp;").replace('<', "&lt;");
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {}' font-family='sans-serif' \
             font-size='12' fill='#1f2328'>\n<rect width='100%' height='100%' fill='white'/>\n{shapes}\
             <text x='16' y='{bottom}'>Shorter is better. {caption}</text>\n</svg>\n",
            bottom + 12
        )
    }
}

/// At least three significant digits, down to hundredths.
fn rounded(figure: f64) -> String {
    let decimals = [100.0, 10.0, 1.0]
        .iter()
        .filter(|&&bound| figure < bound)
        .count();
    format!("{figure:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{rows, server::Program::*};

    fn table(rows: &[(&str, &[(Program, f64)])]) -> String {
        let line = |&(name, figures): &(&str, &[(Program, f64)])| Line {
            row: rows::all()
                .into_iter()
                .find(|row| row.name == name)
                .unwrap(),
            figures: figures
                .iter()
                .map(|&(program, figure)| (program, Some(figure)))
                .collect(),
        };
        Report {
            caption: String::new(),
            programs: vec![Ours],
            lines: rows.iter().map(line).collect(),
        }
        .markdown()
    }

    #[test]
    fn a_target_is_judged_against_the_better_peer() {
        let with = |turbomcp| {
            table(&[(
                "stateless",
                &[(Ours, 10.0), (Rmcp, 40.0), (Turbomcp, turbomcp)],
            )])
        };
        assert!(with(50.0).contains("| 4.00 (rmcp) | 3 | met |"));
        assert!(with(29.0).contains("| 2.90 (turbomcp) | 3 | **missed** |"));
    }

    #[test]
    fn one_peer_gives_a_ratio_and_no_verdict() {
        assert!(
            table(&[("stateless", &[(Ours, 10.0), (Rmcp, 40.0)])])
                .contains("| 4.00 (rmcp) | 3 |  |")
        );
    }

    #[test]
    fn a_cost_that_doubles_is_not_flat() {
        let table = table(&[
            ("second-1", &[(Ours, 10.0)]),
            ("second-60", &[(Ours, 20.0)]),
        ]);
        assert!(table.contains("| 0.50 (second-1) | 0.85 | **missed** |"));
    }
}
