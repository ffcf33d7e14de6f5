//! Searches for words that most lines lack. Each makes a cheap test first, because `split_once` and
//! `strip_prefix` alone would spend most of `explain`'s time on finding nothing.

/// What follows the first `label`.
pub fn after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.contains(label).then(|| Some(text.split_once(label)?.1))?
}

/// What precedes and follows the last `label`.
pub fn around_last<'a>(text: &'a str, label: &str) -> Option<(&'a str, &'a str)> {
    text.contains(label).then(|| text.rsplit_once(label))?
}

/// What follows each of the `prefixes` that `word` starts with.
pub fn after_any<'a>(word: &'a str, prefixes: &'a [&str]) -> impl Iterator<Item = &'a str> {
    let first = word.bytes().next();
    let alike = prefixes.iter().filter(move |prefix| prefix.bytes().next() == first);
    alike.filter_map(|prefix| word.strip_prefix(prefix))
}
