//! Works out a file's format, and where in its lines the wanted columns are.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::cells::Cells;
use super::error::{listed, quoted};
use super::records::{Framing, Records, SEPARATORS};
use super::value::normalised;
use super::{DataError, Options, Result, libsvm};

/// Lines that are searched for the header.
const TOP_LINES: usize = 32;
const DEFAULT_LABELS: [&str; 2] = ["label", "click"];

/// How to read the rows of one file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Layout {
    Table(Table),
    Libsvm,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Table {
    separator: u8,
    width: usize,
    pub label: Option<usize>,
    /// The position of each wanted column.
    pub columns: Vec<usize>,
}

impl Layout {
    pub fn framing(&self) -> Framing {
        match self {
            Self::Table(table) => {
                Framing::Table { separator: table.separator, labelled: table.label.is_some() }
            }
            Self::Libsvm => Framing::Libsvm,
        }
    }
}

impl Table {
    /// Where the comma marks decimals, spreadsheets separate with semicolons.
    pub fn decimal_comma(&self) -> bool {
        self.separator == b';'
    }

    pub fn split(&self, record: &[u8], cells: &mut Cells) -> Result<()> {
        cells.split(record, self.separator)?;
        if cells.len() == self.width {
            return Ok(());
        }
        let fix = if cells.len() < self.width {
            "complete the line, with a separator for each blank value"
        } else {
            "put quotes around values that contain the separator"
        };
        Err(DataError::input(format!(
            "the header has {} columns separated by {:?}, but this line has {}; {fix}",
            self.width,
            char::from(self.separator),
            cells.len()
        )))
    }
}

/// The columns that are read from every file of a data set.
#[derive(Default)]
pub(super) struct Wanted {
    pub libsvm: bool,
    pub label: String,
    pub label_optional: bool,
    pub columns: Vec<String>,
}

impl Wanted {
    /// Chooses columns from the first training file. Also returns the names of those left out.
    pub fn choose(records: &mut Records, options: &Options) -> Result<(Self, Vec<String>)> {
        let labels: Vec<&str> = options.label.as_deref().map_or(DEFAULT_LABELS.to_vec(), |label| vec![label]);
        let fits = |header: &Header| header.filled() > 1 && labels.iter().any(|label| header.has(label));
        match read_top(records, fits)? {
            Top::Header(header) => {
                header.choose(&labels, options).map_err(|error| error.at_line(header.line))
            }
            Top::Libsvm
                if options.label.is_none() && options.ignore.is_empty() && options.numeric.is_empty() =>
            {
                Ok((Self { libsvm: true, ..Self::default() }, Vec::new()))
            }
            Top::Libsvm => Err(DataError::input(
                "a libsvm file has no named columns; leave out --label, --ignore and --numeric",
            )),
        }
    }

    /// Reads past the header, and leaves `records` at the first row.
    pub fn locate(&self, records: &mut Records) -> Result<Layout> {
        let fits = |header: &Header| !self.libsvm && self.required().all(|name| header.has(name));
        let layout = match (read_top(records, fits)?, self.libsvm) {
            (Top::Libsvm, true) => Layout::Libsvm,
            (Top::Header(header), false) => {
                Layout::Table(header.locate(self).map_err(|error| error.at_line(header.line))?)
            }
            (Top::Libsvm, false) => return Err(other_format("libsvm", "a table with a header")),
            (Top::Header(_), true) => return Err(other_format("a table", "libsvm")),
        };
        records.framing = layout.framing();
        Ok(layout)
    }

    fn required(&self) -> impl Iterator<Item = &String> {
        (!self.label_optional).then_some(&self.label).into_iter().chain(&self.columns)
    }
}

fn other_format(found: &str, expected: &str) -> DataError {
    DataError::input(format!("this looks like {found}, but the training data is {expected}; use one format"))
}

pub(super) fn repeated_header() -> DataError {
    DataError::input("the header is repeated here; remove the line, or pass the parts as separate files")
}

enum Top {
    Header(Header),
    Libsvm,
}

/// Finds the first line that `fits` and is wider than every line above it, which are titles.
/// If there is none, the widest line is the header to complain about.
fn read_top(records: &mut Records, fits: impl Fn(&Header) -> bool) -> Result<Top> {
    let mut widest: Option<Header> = None;
    let mut only_comments = true;
    let mut lines = 0;
    while lines < TOP_LINES {
        let Some(record) = records.next()? else { break };
        let comment = record.text.trim_ascii_start().starts_with(b"#");
        let header = Header::parse(record.text, record.line, &fits);
        let fitting = header.as_ref().is_ok_and(&fits);
        if only_comments && !fitting && libsvm::recognises(record.text) {
            records.put_back();
            return Ok(Top::Libsvm);
        }
        if comment && !fitting {
            continue;
        }
        let header = header.map_err(|error| error.at_line(record.line))?;
        if widest
            .as_ref()
            .is_none_or(|widest| header.filled() > widest.filled() || fitting && widest.filled() < 2)
        {
            if fitting {
                return Ok(Top::Header(header));
            }
            widest = Some(header);
        }
        only_comments = false;
        lines += 1;
    }
    widest.map(Top::Header).ok_or_else(|| DataError::input("the file is empty; check the step that wrote it"))
}

struct Header {
    line: u64,
    separator: u8,
    names: Vec<String>,
    /// By normalised name. Unnamed columns are absent.
    positions: HashMap<String, Vec<usize>>,
}

impl Header {
    /// Tries each separator, and prefers one that fits, then the one that gives most columns.
    fn parse(text: &[u8], line: u64, fits: impl Fn(&Self) -> bool) -> Result<Self> {
        let candidates = SEPARATORS.iter().rev().map(|&separator| Self::split(text, line, separator));
        // A separator that fails outranks one that does not occur: its error is the one to show.
        let rank = |candidate: &Result<Self>| match candidate {
            Ok(header) => (fits(header), header.names.len() > 1, header.names.len()),
            Err(_) => (false, true, 0),
        };
        candidates.max_by_key(rank).expect("there are separators")
    }

    fn split(text: &[u8], line: u64, separator: u8) -> Result<Self> {
        let mut cells = Cells::default();
        cells.split(text, separator)?;
        let mut names: Vec<String> =
            (0..cells.len()).map(|at| String::from_utf8_lossy(cells.get(at).text).into_owned()).collect();
        // NumPy writes its header as a comment.
        if let Some(name) = names[0].strip_prefix("# ") {
            names[0] = name.to_owned();
        }
        let mut positions: HashMap<String, Vec<usize>> = HashMap::new();
        for (position, name) in names.iter().enumerate().filter(|(_, name)| !is_unnamed(name)) {
            positions.entry(normalised(name)).or_default().push(position);
        }
        Ok(Self { line, separator, names, positions })
    }

    fn filled(&self) -> usize {
        self.names.iter().filter(|name| !name.is_empty()).count()
    }

    fn has(&self, name: &str) -> bool {
        self.positions.contains_key(&normalised(name))
    }

    fn position(&self, name: &str) -> Result<usize> {
        match self.positions.get(&normalised(name)).map(Vec::as_slice) {
            Some(&[position]) => Ok(position),
            Some(&[first, second, ..]) => Err(DataError::input(format!(
                "columns {} and {} are both called {}; rename one",
                first + 1,
                second + 1,
                quoted(name)
            ))),
            _ => Err(self.lacks(&format!("no column is called {}", quoted(name)), "check the spelling")),
        }
    }

    fn lacks(&self, what: &str, fix: &str) -> DataError {
        let fix = match &self.names[..] {
            names if names.iter().any(|name| matches!(name.as_str(), "0" | "1" | "-1")) => {
                "if this line is data, add a header line that names the columns"
            }
            [only] if only.contains([' ', ':']) => "separate columns with commas, tabs or semicolons",
            _ => fix,
        };
        DataError::input(format!("{what}: the header has {}; {fix}", listed(&self.names)))
    }

    fn choose(&self, labels: &[&str], options: &Options) -> Result<(Wanted, Vec<String>)> {
        let label = self.choose_label(labels, options)?;
        for (flag, names) in [("--ignore", &options.ignore), ("--numeric", &options.numeric)] {
            for name in names {
                if !self.names.iter().any(|known| normalised(known) == normalised(name)) {
                    let what = format!("{flag} names {}, which is not a column", quoted(name));
                    return Err(self.lacks(&what, "check the spelling"));
                }
                if normalised(name) == normalised(&label) {
                    let cause = format!("{flag} names the label, {}; leave it out", quoted(name));
                    return Err(DataError::input(cause));
                }
            }
        }
        let ignored: HashSet<String> = options.ignore.iter().map(|name| normalised(name)).collect();
        let inputs = self.names.iter().filter(|name| normalised(name) != normalised(&label)).cloned();
        let (left_out, columns): (Vec<_>, Vec<_>) =
            inputs.partition(|name| is_unnamed(name) || ignored.contains(&normalised(name)));
        if columns.is_empty() {
            return Err(DataError::input("no column is left to learn from; keep one besides the label"));
        }
        Ok((Wanted { libsvm: false, label, label_optional: false, columns }, left_out))
    }

    fn choose_label(&self, labels: &[&str], options: &Options) -> Result<String> {
        let ignored = |label: &str| options.ignore.iter().any(|name| normalised(name) == normalised(label));
        let mut found: Vec<&str> = labels.iter().copied().filter(|label| self.has(label)).collect();
        if found.len() > 1 {
            found.retain(|label| !ignored(label));
        }
        match found[..] {
            [label] => Ok(self.names[self.position(label)?].clone()),
            [] => {
                let names: Vec<String> = labels.iter().map(quoted).collect();
                let what = format!("there is no label column called {}", names.join(" or "));
                Err(self.lacks(&what, "name the label column with --label"))
            }
            _ => Err(DataError::input(format!(
                "{} could each be the label; choose with --label",
                listed(&found)
            ))),
        }
    }

    fn locate(&self, wanted: &Wanted) -> Result<Table> {
        let missing: Vec<&String> = wanted.required().filter(|name| !self.has(name)).collect();
        if !missing.is_empty() {
            let what = format!("the file lacks {}", listed(&missing));
            return Err(self.lacks(&what, "add or rename columns to match"));
        }
        Ok(Table {
            separator: self.separator,
            width: self.names.len(),
            label: self.has(&wanted.label).then(|| self.position(&wanted.label)).transpose()?,
            columns: wanted.columns.iter().map(|name| self.position(name)).collect::<Result<_>>()?,
        })
    }
}

/// pandas writes its row index without a name, and calls that `Unnamed: 0` when it reads it back.
fn is_unnamed(name: &str) -> bool {
    name.is_empty()
        || normalised(name).strip_prefix("unnamed: ").is_some_and(|rest| rest.parse::<f32>().is_ok())
}
