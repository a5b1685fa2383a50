//! The two ends of a run. The driver names each point and keeps the time; the peer plays its part.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use farpull_transport::{Connection, Endpoint};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::point::{Point, Test};
use super::timing::Figures;
use super::{all_reduce, rows, transfers};
use crate::failure::Failure;

/// How long a peer waits for a driver to come, or to finish a point.
pub const PEER_PATIENCE: Duration = Duration::from_secs(3600);
/// Filling or checking gigabytes takes longer than any transfer.
pub const SET_UP_PATIENCE: Duration = Duration::from_secs(600);

pub struct Session {
    pub endpoint: Endpoint,
    pub connection: Connection,
}

impl Session {
    pub fn connect(endpoint: Endpoint, address: &str) -> Result<Self, Failure> {
        Ok(Self { connection: endpoint.connect(address)?, endpoint })
    }

    /// How long one operation may take.
    pub fn patience(&self) -> Duration {
        self.endpoint.config().peer_timeout
    }

    /// Messages are JSON, so that another command or release is told from this one by its field names.
    pub fn tell(&mut self, message: &impl Serialize) -> Result<(), Failure> {
        Ok(self.connection.send_message(&serde_json::to_vec(message).expect("messages are plain data"))?)
    }

    pub fn hear<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<T, Failure> {
        serde_json::from_slice(&self.connection.wait_message(timeout)?).map_err(|_| {
            Failure::input(format!(
                "{} runs another farpull command or release; run the same on both hosts",
                self.connection.peer()
            ))
        })
    }

    /// Runs one end's part. If that fails, the other end is told why.
    pub fn run<T>(mut self, part: impl FnOnce(&mut Self) -> Result<T, Failure>) -> Result<T, Failure> {
        part(&mut self).inspect_err(|failure| self.connection.abort(&failure.message))
    }

    /// The driver's part. `address` is the peer's; `each` gets the figures as they come.
    pub fn drive(
        &mut self,
        address: &str,
        plan: &super::Plan,
        mut each: impl FnMut(&Connection, Point, Figures) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        for point in &plan.points {
            self.tell(&Some(point))?;
            let recorder = match point.test {
                Test::Latency | Test::Bandwidth => transfers::drive(self, point, plan.duration)?,
                Test::Pull | Test::Push => rows::drive(self, host, point, plan.duration)?,
                Test::Allreduce => all_reduce::drive(self, host, point, plan.duration)?,
            };
            // The peer has found its side of the data right.
            self.hear::<()>(SET_UP_PATIENCE)?;
            each(&self.connection, *point, recorder.figures(point))?;
        }
        self.tell(&None::<Point>)?;
        self.hear(self.patience())
    }

    /// The peer's part. `ip` is where it listens.
    pub fn serve(&mut self, ip: IpAddr) -> Result<(), Failure> {
        let any_port = SocketAddr::new(ip, 0).to_string();
        while let Some(point) = self.hear::<Option<Point>>(PEER_PATIENCE)? {
            point.check().map_err(Failure::input)?;
            match point.test {
                Test::Latency | Test::Bandwidth => transfers::serve(self, &point)?,
                Test::Pull | Test::Push => rows::serve(self, &any_port)?,
                Test::Allreduce => all_reduce::serve(self, &any_port, &point)?,
            }
            self.tell(&())?;
        }
        self.tell(&())?;
        // The driver hangs up once it has that answer.
        _ = self.connection.wait_message(self.patience());
        Ok(())
    }
}
