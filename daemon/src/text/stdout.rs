//! Printing a command's result.

use crate::error::Failure;

/// Writes to standard output. A closed pipe, as after `| head`, is not an error.
pub fn print(text: &str) -> Result<(), Failure> {
    match std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<(), Failure> {
    print(&(serde_json::to_string_pretty(value).map_err(std::io::Error::from)? + "\n"))
}

/// Prints `value` as JSON if `is_json`, and otherwise what `text` makes of it.
pub fn print_either<T: serde::Serialize>(
    is_json: bool,
    value: &T,
    text: impl FnOnce(&T) -> String,
) -> Result<(), Failure> {
    if is_json { print_json(value) } else { print(&text(value)) }
}
