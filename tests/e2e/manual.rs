//! The project's pages, as a reader follows them.

use std::path::Path;

const PAGES: [&str; 5] = ["*.md", "docs/*.md", "examples/*.md", "fuzz/*.md", "tests/*/*.md"];

/// The link anchor that GitHub derives from a Markdown heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&c| c.is_alphanumeric() || "-_".contains(c)).collect()
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    let has_heading =
        |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
    target.exists() && (wanted.is_empty() || std::fs::read_to_string(target).is_ok_and(has_heading))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let checkout = glob::Pattern::escape(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let (mut followed, mut broken) = (0, Vec::new());
    for page in PAGES.iter().flat_map(|it| glob::glob(&format!("{checkout}/{it}")).unwrap()) {
        let page = page.unwrap();
        let text = std::fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            followed += 1;
            if !leads_somewhere(&page, link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(followed > 100 && broken.is_empty(), "{followed} followed; broken: {broken:#?}");
}
