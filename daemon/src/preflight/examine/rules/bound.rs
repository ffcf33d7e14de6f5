//! Limits the size of the examination that a rank sends, whatever its environment and files
//! contain.

use crate::preflight::results::Examination;

pub const MAX_BYTES: usize = 32 << 10;
const MAX_FINDINGS: usize = 64;
const MAX_EVIDENCE: usize = 8;
const MAX_SENTENCE_BYTES: usize = 600;
const MAX_NAME_BYTES: usize = 255;

/// Shortens an examination without changing its status. Evidence is dropped first, and then the
/// mildest findings.
pub fn fit(mut examination: Examination) -> Examination {
    cut(&mut examination.host, MAX_NAME_BYTES);
    examination.findings.truncate(MAX_FINDINGS);
    for finding in &mut examination.findings {
        cut(&mut finding.summary, MAX_SENTENCE_BYTES);
        cut(&mut finding.fix.summary, MAX_SENTENCE_BYTES);
        // Keep the last entries: evidence lists a limit's settings in order, and the last wins.
        finding.evidence.drain(..finding.evidence.len().saturating_sub(MAX_EVIDENCE));
        for evidence in &mut finding.evidence {
            cut(&mut evidence.source, MAX_NAME_BYTES);
            cut(&mut evidence.seen, MAX_NAME_BYTES);
        }
    }
    let is_large = |it: &Examination| serde_json::to_vec(it).is_ok_and(|it| it.len() >= MAX_BYTES);
    if is_large(&examination) {
        examination.findings.iter_mut().for_each(|finding| finding.evidence.clear());
    }
    while examination.findings.len() > 1 && is_large(&examination) {
        examination.findings.pop();
    }
    examination
}

/// Shortens a text by cutting out its middle, which usually holds a setting's long value, so that
/// the setting's name at the start and its effect at the end survive.
fn cut(text: &mut String, most: usize) {
    if text.len() > most {
        let before = (0..=most / 2).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
        let after = (text.len() - most / 2 + 4..).find(|&at| text.is_char_boundary(at));
        text.replace_range(before..after.unwrap_or(text.len()), "...");
    }
}
