//! The switches that a rank's host is behind, as `--switches` or the launcher names them.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Each level gives a port up to two links, and all of them should fit into one wave.
const MAX_LEVELS: usize = 6;
const MAX_NAME_BYTES: usize = 200;

/// The names of a host's switches, with the widest first and the leaf last. Both their number and
/// their length are bounded, also when they come from another rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct SwitchNames(Vec<String>);

impl From<Vec<String>> for SwitchNames {
    fn from(mut names: Vec<String>) -> Self {
        names.retain(|name| !name.is_empty());
        names.drain(..names.len().saturating_sub(MAX_LEVELS));
        for name in names.iter_mut().filter(|name| name.len() > MAX_NAME_BYTES) {
            let end = (0..=MAX_NAME_BYTES).rfind(|&at| name.is_char_boundary(at));
            name.truncate(end.unwrap_or(0));
        }
        Self(names)
    }
}

impl FromStr for SwitchNames {
    type Err = std::convert::Infallible;

    /// Commas separate the levels, except within brackets, as in `spine[1,3],leaf4`. A level may be
    /// empty, so that a launcher can pass on a label that some hosts lack.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut in_brackets = false;
        let names = text.split(|c| {
            in_brackets = c == '[' || (in_brackets && c != ']');
            c == ',' && !in_brackets
        });
        Ok(Vec::from_iter(names.map(|name| name.trim().to_owned())).into())
    }
}

impl SwitchNames {
    pub fn names(&self) -> &[String] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn given_names_are_split_outside_brackets_and_those_of_other_ranks_are_bounded() {
        let Ok(given) = "spine[1,3], ,leaf4".parse::<SwitchNames>();
        assert_eq!(given.names(), ["spine[1,3]", "leaf4"]);
        let sent = serde_json::to_string(&vec!["€".repeat(999); 99]).unwrap();
        let names: SwitchNames = serde_json::from_str(&sent).unwrap();
        assert_eq!(names.names(), vec!["€".repeat(MAX_NAME_BYTES / 3); MAX_LEVELS]);
    }
}
