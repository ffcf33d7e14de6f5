//! The arguments of `ulimit`.

use crate::Location;
use crate::limit::{Limit, Resource};
use crate::start_script::Ulimit;

/// Parses as bash's builtins/ulimit.def does. With neither -S nor -H, both bounds are set.
pub fn parse(arguments: &[&str], at: &Location) -> Vec<Ulimit> {
    let arguments: Vec<_> =
        arguments.iter().copied().take_while(|word| !word.contains('>')).collect();
    let flag = |letter| arguments.iter().any(|word| word.starts_with('-') && word.contains(letter));
    let (soft, hard) = (flag('S') || !flag('H'), flag('H') || !flag('S'));
    let mut resource = None;
    let mut found = Vec::new();
    for word in &arguments {
        if let Some(letters) = word.strip_prefix('-') {
            resource = match letters.trim_matches(['S', 'H']) {
                "" => resource,
                "l" => Some(Resource::Memlock),
                "n" => Some(Resource::Nofile),
                "s" => Some(Resource::Stack),
                "v" => Some(Resource::As),
                "u" => Some(Resource::Nproc),
                _ => None,
            };
        } else if let Some(resource) = resource.take() {
            let value = match *word {
                "unlimited" => Some(Limit::Unlimited),
                number => number.parse().ok().map(|number| resource.limit_from_kib(number)),
            };
            let text = format!("ulimit {}", arguments.join(" "));
            found.push(Ulimit { resource, soft, hard, value, text, at: at.clone() });
        }
    }
    found
}
