//! Where a worker computes, and how much of each batch it takes.

use serde::{Deserialize, Serialize};

use super::Error;
use crate::models::Gpu;

const SHARE_MAX: usize = 1000;

/// One worker's processor and load. By default that is the CPU, and an equal share.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Place {
    /// The GPU that computes, if one does.
    pub gpu: Option<Gpu>,
    /// Batches are split in these proportions, one for each worker and the same on all. Empty if they are equal.
    pub shares: Vec<usize>,
}

impl Place {
    /// Checks the shares for a job of so many workers.
    pub fn validate(&self, workers: usize) -> Result<(), Error> {
        let Self { shares, .. } = self;
        if shares.is_empty()
            || (shares.len() == workers && shares.iter().all(|share| (1..=SHARE_MAX).contains(share)))
        {
            return Ok(());
        }
        Err(Error::Settings(format!(
            "the shares are {shares:?}, but must be a number from 1 to {SHARE_MAX} for each of the {workers} workers"
        )))
    }

    /// Of the equal parts of a batch: the first that worker `rank` takes, how many it takes, and their number.
    pub fn parts(&self, rank: usize, workers: usize) -> (usize, usize, usize) {
        match &self.shares[..] {
            [] => (rank, 1, workers),
            shares => (shares[..rank].iter().sum(), shares[rank], shares.iter().sum()),
        }
    }
}
