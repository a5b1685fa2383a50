//! Where the secret of a job that spans several commands comes from.

use std::env::{self, VarError};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use farpull_transport::Secret;

use crate::failure::Failure;

pub const VARIABLE: &str = "FARPULL_SECRET";
/// Stands in on loopback, so that two commands find each other with no set-up.
const NO_SECRET: &str = "none";
const FILE_BYTES_MAX: u64 = 4096;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Transport")]
pub struct SecretArgs {
    /// A file with the secret that shards and workers share [default: the variable FARPULL_SECRET]
    #[arg(long, value_name = "PATH")]
    secret_file: Option<PathBuf>,
}

impl SecretArgs {
    /// The user's secret. Only a job that stays on loopback may go without.
    pub fn secret(&self, on_loopback: bool) -> Result<Secret, Failure> {
        let text = match (&self.secret_file, env::var(VARIABLE)) {
            (Some(path), _) => read(path)
                .map_err(|error| Failure::input(format!("cannot read the secret from {path:?}: {error}")))?,
            (None, Ok(text)) => text,
            (None, Err(VarError::NotUnicode(_))) => {
                return Err(Failure::input(format!(
                    "{VARIABLE} is not text; make one with `openssl rand -hex 32`"
                )));
            }
            (None, Err(VarError::NotPresent)) if on_loopback => {
                tracing::warn!("{VARIABLE} is not set, so any user of this host can join the job");
                NO_SECRET.into()
            }
            (None, Err(VarError::NotPresent)) => {
                return Err(Failure::input(format!(
                    "a job that reaches beyond loopback needs a secret; make one with `openssl rand -hex 32`, \
                     and give it to every command of the job in {VARIABLE} or --secret-file"
                )));
            }
        };
        Ok(Secret::new(&text)?)
    }
}

fn read(path: &Path) -> io::Result<String> {
    let (file, mut text) = (File::open(path)?, String::new());
    if (&file).take(FILE_BYTES_MAX + 1).read_to_string(&mut text)? as u64 > FILE_BYTES_MAX {
        return Err(io::Error::other(format!("it is longer than {FILE_BYTES_MAX} bytes")));
    }
    if file.metadata()?.permissions().mode() & 0o044 != 0 {
        tracing::warn!("other users can read the secret in {path:?}; `chmod 600` it");
    }
    Ok(text)
}
