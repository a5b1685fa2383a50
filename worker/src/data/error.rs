//! The one error of the readers: where, what, and how to fix it.

use std::fmt::{self, Write};
use std::io::{self, ErrorKind};

/// Why data could not be read. The message names the file, line and column where they are known.
#[derive(Debug)]
pub struct DataError(Box<Details>);

#[derive(Debug)]
struct Details {
    bad_input: bool,
    file: Option<String>,
    line: Option<u64>,
    column: Option<String>,
    cause: String,
}

impl DataError {
    /// Whether the user's files or arguments are at fault, rather than the system.
    pub fn is_bad_input(&self) -> bool {
        self.0.bad_input
    }

    #[cold]
    pub(super) fn input(cause: impl Into<String>) -> Self {
        Self(Box::new(Details { bad_input: true, file: None, line: None, column: None, cause: cause.into() }))
    }

    pub(super) fn system(cause: impl Into<String>) -> Self {
        let mut error = Self::input(cause);
        error.0.bad_input = false;
        error
    }

    pub(super) fn io(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Self::input("no such file; check the path"),
            ErrorKind::PermissionDenied => Self::input("permission denied; make the file readable"),
            // Only the decompressor reports errors that do not come from the operating system.
            _ if error.raw_os_error().is_none() => Self::input(format!(
                "the gzip data is cut short or damaged ({error}); copy or compress the file again"
            )),
            _ => Self::system(format!("cannot read: {error}")),
        }
    }

    pub(super) fn changed() -> Self {
        Self::input("the file changed after it was checked; let its writer finish, then run again")
    }

    pub(super) fn in_file(mut self, name: &str) -> Self {
        self.0.file = Some(name.to_owned());
        self
    }

    pub(super) fn at_line(mut self, line: u64) -> Self {
        self.0.line = Some(line);
        self
    }

    pub(super) fn in_column(mut self, name: &str) -> Self {
        self.0.column = Some(quoted(name));
        self
    }
}

impl fmt::Display for DataError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { file, line, column, cause, .. } = &*self.0;
        let place = [
            file.as_deref().map(printable),
            line.map(|line| format!("line {line}")),
            column.as_ref().map(|column| format!("column {column}")),
        ];
        let place: Vec<String> = place.into_iter().flatten().collect();
        if place.is_empty() { f.write_str(cause) } else { write!(f, "{}: {cause}", place.join(", ")) }
    }
}

impl std::error::Error for DataError {}

/// Escapes whatever a terminal would act on or hide.
pub(super) fn printable(text: &str) -> String {
    let mut out = String::new();
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => out.push(c),
            _ => write!(out, "{}", c.escape_debug()).expect("a String accepts every write"),
        }
    }
    out
}

/// A user's text as it appears in a message: escaped, cut to a readable length and in quotes.
pub(super) fn quoted(text: impl AsRef<[u8]>) -> String {
    const CHARS_MAX: usize = 60;
    let text = String::from_utf8_lossy(text.as_ref());
    let head: String = text.chars().take(CHARS_MAX).collect();
    format!("\"{}{}\"", printable(&head), if head.len() < text.len() { "..." } else { "" })
}

/// The first few of `names`, quoted.
pub(super) fn listed(names: &[impl AsRef<str>]) -> String {
    const SHOWN_MAX: usize = 12;
    let shown: Vec<String> = names.iter().take(SHOWN_MAX).map(|name| quoted(name.as_ref())).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
