//! Whether a line of a script is reached: certainly, perhaps, or not at all.

/// A `case` statement that encloses the current line.
struct Case {
    is_reached: bool,
    /// Whether the `case` tests the script's first argument, and that argument is known.
    is_decided: bool,
    expects_pattern: bool,
    has_matched: bool,
    is_in_taken_branch: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Block {
    /// An `if` or a loop.
    Test,
    /// A function's body or a group.
    Braces,
}

/// The constructs that are open at one place in a file.
#[derive(Default)]
pub struct Flow {
    cases: Vec<Case>,
    /// The open blocks, each with a flag that is true if its body may not run.
    blocks: Vec<(Block, bool)>,
    /// Set between a function's name and its `{`. True means that the function may never be called.
    function: Option<bool>,
    /// The word that ends the here-document that is being skipped.
    document_end: Option<String>,
}

impl Flow {
    pub fn is_reached(&self) -> bool {
        self.cases.last().is_none_or(|case| case.is_in_taken_branch)
    }

    pub fn is_certain(&self) -> bool {
        const MAX_DEPTH: usize = 64;
        self.cases.len() + self.blocks.len() <= MAX_DEPTH
            && self.cases.iter().all(|case| case.is_decided)
            && self.blocks.iter().all(|block| !block.1)
    }

    /// Whether the line is inside a here-document. This must be called for every line, in order.
    pub fn is_text(&mut self, line: &str) -> bool {
        if let Some(end) = &self.document_end {
            self.document_end = (line.trim() != end).then(|| end.clone());
            return true;
        }
        let word = line
            .split_once("<<")
            .and_then(|(_, rest)| rest.trim_start_matches('-').split_whitespace().next());
        let word = word.map(|word| word.trim_matches(['"', '\'', '\\', ';']));
        self.document_end = word.filter(|it| it.starts_with(char::is_alphabetic)).map(Into::into);
        false
    }

    /// Handles a `;;`, after which the next pattern of the `case` is expected.
    pub fn end_branch(&mut self) {
        self.cases.last_mut().into_iter().for_each(|case| case.expects_pattern = true);
    }

    /// Strips the keywords from the front of a command, and tracks the blocks that they open and
    /// close. `holds` says whether the remaining words are a test that is known to succeed.
    pub fn past_keywords<'w>(
        &mut self,
        mut words: &'w [&'w str],
        holds: impl Fn(&[&str]) -> bool,
    ) -> &'w [&'w str] {
        // Assume that a function such as `start` or `do_start` is called when the service starts.
        let may_not_be_called = |name: &str| !name.contains("start") || name.contains("restart");
        loop {
            match words {
                ["if" | "while" | "until" | "for", rest @ ..] => {
                    self.blocks.push((Block::Test, !holds(rest)));
                }
                ["else" | "elif", ..] => {
                    self.blocks.last_mut().into_iter().for_each(|block| block.1 = true);
                }
                ["function", name, ..] | [name, "()", ..] => {
                    self.function = Some(may_not_be_called(name));
                    words = &words[1..];
                }
                [name, ..] if name.contains("()") => {
                    self.function = Some(may_not_be_called(name));
                    if name.ends_with('{') {
                        self.blocks.push((Block::Braces, self.function.take() == Some(true)));
                    }
                }
                ["{", ..] => self.blocks.push((Block::Braces, self.function.take() == Some(true))),
                ["}", ..] => _ = self.blocks.pop_if(|block| block.0 == Block::Braces),
                ["fi" | "done", ..] => _ = self.blocks.pop_if(|block| block.0 == Block::Test),
                ["then" | "do" | "!" | "builtin" | "command", ..] => {}
                _ => return words,
            }
            words = &words[1..];
        }
    }

    /// Takes `case WORD in`, a branch's patterns or `esac` off the front of a statement.
    pub fn past_case_syntax<'s>(
        &mut self,
        mut statement: &'s str,
        argument: Option<&str>,
    ) -> &'s str {
        let cases = &mut self.cases;
        loop {
            statement = statement.trim();
            let opening = statement.strip_prefix("case ").and_then(|rest| rest.split_once(" in"));
            if statement.split_whitespace().next() == Some("esac") {
                cases.pop();
                return "";
            } else if let Some((word, rest)) = opening {
                let is_first_argument = word.trim_matches(['"', '$', '{', '}', ' ']) == "1";
                let is_reached = cases.last().is_none_or(|outer| outer.is_in_taken_branch);
                cases.push(Case {
                    is_reached,
                    is_decided: is_first_argument && argument.is_some(),
                    expects_pattern: true,
                    has_matched: false,
                    is_in_taken_branch: is_reached,
                });
                statement = rest;
            } else if let Some(case) = cases.last_mut().filter(|case| case.expects_pattern)
                && let Some((patterns, rest)) = statement.split_once(')')
            {
                let matches = patterns.split('|').any(|pattern| {
                    let pattern = glob::Pattern::new(pattern.trim().trim_matches(['(', '"', '\'']));
                    pattern.is_ok_and(|pattern| argument.is_some_and(|it| pattern.matches(it)))
                });
                let is_taken = !case.is_decided || (matches && !case.has_matched);
                case.is_in_taken_branch = case.is_reached && is_taken;
                (case.expects_pattern, case.has_matched) = (false, case.has_matched || matches);
                statement = rest;
            } else {
                return statement;
            }
        }
    }
}
