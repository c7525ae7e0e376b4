//! Precision and recall on the labelled texts in `../shared/pii`. Run with `--nocapture` for the table.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;

use super::{Kind, find};

/// The data's name for each kind, and the least precision and recall that will do.
const TARGETS: [(&str, Kind, f64, f64); 6] = [
    ("CREDIT_CARD", Kind::Card, 0.95, 0.95),
    ("IBAN_CODE", Kind::Iban, 0.95, 0.95),
    ("US_SSN", Kind::NationalNumber, 0.95, 0.95),
    ("PHONE_NUMBER", Kind::Phone, 0.0, 0.8),
    ("EMAIL_ADDRESS", Kind::Email, 0.95, 0.95),
    ("IP_ADDRESS", Kind::IpAddress, 0.95, 0.95),
];

#[derive(Deserialize)]
struct Sample {
    text: String,
    template: u32,
    spans: Vec<Span>,
}

/// Its offsets count characters.
#[derive(Deserialize)]
struct Span {
    r#type: String,
    start: usize,
    end: usize,
}

#[derive(Default)]
struct Score {
    labelled: u32,
    /// Labelled spans that one of ours, of the same kind, covers whole.
    found: u32,
    reported: u32,
    /// Our spans that cover a whole labelled one of the same kind.
    right: u32,
}

#[test]
fn meets_the_targets() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/pii/texts.jsonl");
    let Ok(lines) = std::fs::read_to_string(path) else {
        // Not `eprintln!`, which the test harness would swallow.
        writeln!(std::io::stderr(), "skipping the labelled personal data: ../shared/pii is absent").ok();
        return;
    };
    let samples: Vec<Sample> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    // The rules were written with only the even templates in view.
    for (title, parity) in [("Even templates (development)", 0), ("Odd templates (held out)", 1)] {
        print(title, &score(samples.iter().filter(|sample| sample.template % 2 == parity)));
    }
    let scores = score(samples.iter());
    print("All templates", &scores);
    for (name, _, precision, recall) in TARGETS {
        let score = &scores[name];
        assert!(f64::from(score.right) / f64::from(score.reported) >= precision, "precision of {name}");
        assert!(f64::from(score.found) / f64::from(score.labelled) >= recall, "recall of {name}");
    }
}

fn score<'a>(samples: impl Iterator<Item = &'a Sample>) -> BTreeMap<&'a str, Score> {
    let mut scores = BTreeMap::<_, Score>::new();
    for Sample { text, spans, .. } in samples {
        let labelled: Vec<_> = spans.iter().map(|span| (span.start..span.end, span.r#type.as_str())).collect();
        let characters = |offset| text[..offset].chars().count();
        let name = |kind| TARGETS.iter().find(|target| target.1 == kind).unwrap().0;
        let reported: Vec<_> = find(text, &Kind::ALL.into())
            .into_iter()
            .map(|(range, kind)| (characters(range.start)..characters(range.end), name(kind)))
            .collect();
        for theirs in &labelled {
            let score = scores.entry(theirs.1).or_default();
            score.labelled += 1;
            score.found += u32::from(reported.iter().any(|ours| covers(ours, theirs)));
        }
        for ours in &reported {
            let score = scores.entry(ours.1).or_default();
            score.reported += 1;
            score.right += u32::from(labelled.iter().any(|theirs| covers(ours, theirs)));
        }
    }
    scores
}

fn covers(ours: &(Range<usize>, &str), theirs: &(Range<usize>, &str)) -> bool {
    ours.1 == theirs.1 && ours.0.start <= theirs.0.start && theirs.0.end <= ours.0.end
}

fn print(title: &str, scores: &BTreeMap<&str, Score>) {
    let share = |part: u32, whole: u32| match whole {
        0 => "-".to_owned(),
        _ => format!("{:.3} ({part}/{whole})", f64::from(part) / f64::from(whole)),
    };
    println!("\n{title}\n{:20}{:18}recall", "type", "precision");
    for (name, score) in scores {
        println!("{name:20}{:18}{}", share(score.right, score.reported), share(score.found, score.labelled));
    }
}
