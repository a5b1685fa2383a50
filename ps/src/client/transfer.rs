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
        let mut routes = std::mem::take(&mut self.send_routes);
        let routed =
            self.route_each(&mut routes, sends.iter().map(|send| (send.selector, send.values.len())));
        self.send_routes = routes;
        routed?;
        for (index, route) in self.send_routes[..sends.len()].iter().enumerate() {
            if self.send_routes[..index].iter().any(|earlier| earlier.table == route.table) {
                let name = &self.tables[route.table].declaration.spec.name;
                return Err(Error::Invalid(format!(
                    "table {name:?} is pushed twice in one step; join the two pushes"
                )));
            }
        }
        let mut routes = std::mem::take(&mut self.pull_routes);
        let routed =
            self.route_each(&mut routes, pulls.iter().map(|pull| (pull.selector, pull.values.len())));
        self.pull_routes = routes;
        routed?;
        for route in &mut self.pull_routes[..pulls.len()] {
            let table = &self.tables[route.table];
            if let Some(remembered) = &table.remembered {
                (0..self.links.len())
                    .for_each(|owner| route.split_direct(owner, remembered, &mut self.scratch));
            }
            if table.declaration.dense.is_none() {
                self.stats.rows_pulled_direct +=
                    route.legs.iter().map(|leg| leg.direct.len() as u64).sum::<u64>();
                self.stats.rows_pulled_gathered +=
                    route.legs.iter().map(|leg| leg.ids.len() as u64).sum::<u64>();
            }
        }
        Ok(())
    }

    /// Takes each selector with the number of floats that the caller has for it.
    fn route_each<'a>(
        &mut self,
        routes: &mut Vec<Route>,
        selectors: impl ExactSizeIterator<Item = (Selector<'a>, usize)>,
    ) -> Result<(), Error> {
        routes.resize_with(routes.len().max(selectors.len()), Route::default);
        for (route, (selector, floats)) in routes.iter_mut().zip(selectors) {
            let declaration = self.resolve(selector.table, selector.ids.is_none())?;
            let (name, dim, ids) =
                (&declaration.spec.name, declaration.spec.dim, selector.ids.unwrap_or_default());
            let needed = declaration.dense.map_or(ids.len() * dim, |layout| layout.len);
            if ids.len() > IDS_MAX {
                return Err(Error::Invalid(format!(
                    "{} ids of table {name:?} are over the limit of 2^30",
                    ids.len()
                )));
            }
            if floats != needed {
                return Err(Error::Invalid(format!(
                    "{name:?} needs {needed} floats here, but was given {floats}"
                )));
            }
            route.reset(selector.table.number as usize, dim, self.links.len());
            match declaration.dense {
                Some(layout) => route.add_blocks(layout, &self.placement),
                None if selector.distinct => route.add_distinct(ids, &self.placement),
                None => route.add_any(ids, &self.placement, &mut self.scratch),
            }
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
        };
        let timeout = self.config.step_timeout.saturating_add(SHARD_HEAD_START);
        run(&mut exchange, &mut self.links, &mut self.waiter, timeout).map_err(|error| self.fail(error))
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
