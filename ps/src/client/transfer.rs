//! Pulls, pushes and steps: checked whole, then routed, then exchanged.

use std::time::Duration;

use farpull_kernels::cpu;

use super::exchange::Exchange;
use super::link::Link;
use super::route::Route;
use super::types::Selector;
use super::{Client, Published, Pull, Push, Share};
use crate::Error;
use crate::wire::piece::{PUSHES, REFUSES, RequestHeader};

/// Optimizers stay finite while a step's summed gradient is below this.
const GRADIENT_SUM_MAX: f32 = 1e15;
const IDS_MAX: usize = 1 << 30;
/// Pulling a row twice is harmless. Where a table's repeats are this rare, looking for them costs more than
/// it saves, so its next few pulls go as they are.
const REPEATS_RARE_BELOW_ONE_IN: usize = 16;
const UNSIFTED_PULLS: u32 = 15;
/// A shard knows which worker is late, so its deadline comes first.
const SHARD_HEAD_START: Duration = Duration::from_secs(5);

impl Client {
    /// Fetches rows as the last step left them, with one request to each shard for all tables.
    pub fn pull(&mut self, pulls: &mut [Pull]) -> Result<(), Error> {
        self.route(&[], pulls)?;
        self.exchange(RequestHeader::default(), &[], pulls)
    }

    /// Pushes this worker's gradients, waits until the step has been applied, and serves `next` from the result.
    ///
    /// Every worker takes every step, with an empty share if it has no data. Shards sum the workers' gradients
    /// in rank order, divide by the total of their samples, and update each row once. If any worker has a
    /// gradient that is NaN, infinite or too large to sum, all get [`Error::StepRefused`]; `next` is still served.
    pub fn step(&mut self, share: Share, pushes: &[Push], next: &mut [Pull]) -> Result<Published, Error> {
        self.route(pushes, next)?;
        let objection = pushes.iter().zip(&self.send_routes).find_map(|(push, route)| {
            self.find_bad_value(push, GRADIENT_SUM_MAX / (self.config.workers * (route.repeats + 1)) as f32)
        });
        let (flags, pushes) =
            if objection.is_some() { (PUSHES | REFUSES, &[][..]) } else { (PUSHES, pushes) };
        self.exchange(
            RequestHeader { samples: share.samples, loss: share.loss, flags, ..Default::default() },
            pushes,
            next,
        )?;
        let published = self.links[0].progress.published;
        let Some(first) = published.refused_by.checked_sub(1) else {
            return Ok(Published { step: published.step, samples: published.samples, loss: published.loss });
        };
        self.stats.steps_refused += 1;
        Err(match objection {
            Some(value) => {
                Error::StepRefused { rank: self.config.rank, cause: format!("a gradient of {value}") }
            }
            None => Error::StepRefused {
                rank: first as usize,
                cause: "a gradient that is NaN or too large".into(),
            },
        })
    }

    /// Waits for every worker, and changes nothing.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.step(Share::default(), &[], &mut []).map(drop)
    }

    /// Sets rows or a dense tensor at once, outside any step; of a repeated id, the last row counts.
    /// Other workers must leave those rows alone until the next [`barrier`](Self::barrier).
    pub fn assign(&mut self, values: Push) -> Result<(), Error> {
        self.route(&[values], &[])?;
        if let Some(value) = self.find_bad_value(&values, f32::MAX) {
            return Err(Error::Invalid(format!("cannot assign {value}: parameters must be finite")));
        }
        self.exchange(RequestHeader::default(), &[values], &mut [])
    }

    fn find_bad_value(&self, push: &Push, limit: f32) -> Option<String> {
        let index = cpu::first_out_of_range(push.values, limit)?;
        let (spec, value) =
            (&self.tables[push.selector.table.number as usize].declaration.spec, push.values[index]);
        Some(match push.selector.ids {
            Some(ids) => format!("{value:e} for id {} of table {:?}", ids[index / spec.dim], spec.name),
            None => format!("{value:e} for element {index} of tensor {:?}", spec.name),
        })
    }

    fn route(&mut self, sends: &[Push], pulls: &[Pull]) -> Result<(), Error> {
        self.owners()?;
        sends.iter().try_for_each(|send| self.check(send.selector, send.values.len()))?;
        pulls.iter().try_for_each(|pull| self.check(pull.selector, pull.values.len()))?;
        self.send_routes.resize_with(self.send_routes.len().max(sends.len()), Route::default);
        for (index, (route, send)) in self.send_routes.iter_mut().zip(sends).enumerate() {
            let declaration = &self.tables[send.selector.table.number as usize].declaration;
            if sends[..index].iter().any(|earlier| earlier.selector.table == send.selector.table) {
                let name = &declaration.spec.name;
                return Err(Error::Invalid(format!(
                    "table {name:?} is pushed twice in one step; join the two pushes"
                )));
            }
            route.plan(send.selector, declaration, &self.placement, &mut self.scratch);
        }
        self.pull_routes.resize_with(self.pull_routes.len().max(pulls.len()), Route::default);
        for (route, Pull { selector, .. }) in self.pull_routes.iter_mut().zip(pulls) {
            let table = &mut self.tables[selector.table.number as usize];
            let distinct = selector.distinct || table.unsifted_pulls > 0;
            route.plan(
                Selector { distinct, ..*selector },
                &table.declaration,
                &self.placement,
                &mut self.scratch,
            );
            table.unsifted_pulls = match selector.ids {
                Some(ids) if !distinct && route.repeats < ids.len() / REPEATS_RARE_BELOW_ONE_IN => {
                    UNSIFTED_PULLS
                }
                _ => table.unsifted_pulls.saturating_sub(1),
            };
            if let Some(remembered) = &table.remembered {
                route.split_direct(remembered, &mut self.scratch);
            }
            for leg in route.legs.iter().filter(|_| selector.ids.is_some()) {
                self.stats.rows_pulled_direct += leg.direct.len() as u64;
                self.stats.rows_pulled_gathered += leg.ids.len() as u64;
            }
        }
        Ok(())
    }

    /// `floats` is how many the caller has for the selected rows.
    fn check(&self, selector: Selector, floats: usize) -> Result<(), Error> {
        let declaration = self.resolve(selector.table, selector.ids.is_none())?;
        let (name, ids) = (&declaration.spec.name, selector.ids.map_or(0, <[u64]>::len));
        if ids > IDS_MAX {
            return Err(Error::Invalid(format!("{ids} ids of table {name:?} are over the limit of 2^30")));
        }
        let needed = declaration.dense.map_or(ids * declaration.spec.dim, |layout| layout.len);
        if floats != needed {
            return Err(Error::Invalid(format!(
                "{name:?} needs {needed} floats here, but was given {floats}"
            )));
        }
        Ok(())
    }

    fn exchange(&mut self, header: RequestHeader, sends: &[Push], pulls: &mut [Pull]) -> Result<(), Error> {
        let mut exchange = Exchange {
            header,
            sends,
            send_routes: &self.send_routes[..sends.len()],
            pull_routes: &self.pull_routes[..pulls.len()],
            pulls,
            tables: &mut self.tables,
            remembered_rows: self.config.remembered_rows,
            streams: self.has_own_core,
            rows_located: 0,
        };
        let timeout = self.config.step_timeout.saturating_add(SHARD_HEAD_START);
        let outcome = run(&mut exchange, &mut self.links, &mut self.waiter, timeout);
        self.stats.rows_pulled_direct += exchange.rows_located;
        self.stats.rows_pulled_gathered -= exchange.rows_located;
        outcome.map_err(|error| self.fail(error))
    }
}

fn run(
    exchange: &mut Exchange,
    links: &mut [Link],
    waiter: &mut farpull_transport::Waiter,
    timeout: Duration,
) -> Result<(), Error> {
    links.iter_mut().for_each(|link| exchange.begin(link));
    loop {
        let (mut worked, mut unfinished) = (false, None);
        for (owner, link) in links.iter_mut().enumerate() {
            worked |= exchange.advance(owner, link)?;
            unfinished = unfinished.or_else(|| (!exchange.is_done(owner, link)).then_some(owner));
        }
        let Some(owner) = unfinished else { return Ok(()) };
        if !worked && !waiter.wait(links, timeout) {
            return Err(Error::Timeout { whom: links[owner].name(), waited: timeout });
        }
    }
}
