//! Keeps `docs/spec-coverage.md` from naming a test that has been renamed or removed.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

fn read_tests(folder: &Path, all: &mut String) {
    for path in fs::read_dir(folder)
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
    {
        match path.extension() {
            Some(extension) if extension == "rs" => {
                all.push_str(&fs::read_to_string(path).unwrap())
            }
            _ => read_tests(&path, all),
        }
    }
}

#[test]
fn every_test_that_the_table_names_exists() {
    let (crates, mut tests) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join(".."),
        String::new(),
    );
    for entry in fs::read_dir(&crates).unwrap() {
        read_tests(&entry.unwrap().path().join("tests"), &mut tests);
    }
    let table = fs::read_to_string(crates.join("../docs/spec-coverage.md")).unwrap();
    let cells = table
        .lines()
        .filter_map(|row| row.strip_prefix('|')?.rsplit('|').nth(1));
    let names: Vec<_> = cells
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .collect();
    let functions = tests
        .split("fn ")
        .filter_map(|rest| rest.split(['(', '<']).next());
    let functions: BTreeSet<_> = functions.collect();
    let missing: Vec<_> = names
        .iter()
        .filter(|name| !functions.contains(**name))
        .collect();
    assert!(names.len() > 50 && missing.is_empty(), "{missing:?}");
}
