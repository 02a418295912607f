//! Stops every rank, with the cause, soon after any rank's checkpoint has failed.
//!
//! The library would report the failure only at the next save, which may be hours away, and only in the
//! process that made it. The other processes would wait for that one until the group's timeout.

use std::collections::VecDeque;

use fencework::{Error, Fence, Group, Readback, Result};

/// Each rank's report is the text of its failure, cut or padded with zeros to this length.
const REPORT_BYTES: usize = 1024;

pub struct Saves {
    world: Group,
    /// The checkpoints that are on their way to the disk, oldest first.
    pending: VecDeque<Fence>,
    failure: Option<Error>,
    /// All ranks' reports. They are read a step late, so that the devices always have work.
    reports: Option<Readback<u8>>,
}

impl Saves {
    pub fn new(world: Group) -> Self {
        Self { world, pending: VecDeque::new(), failure: None, reports: None }
    }

    /// Takes the outcome of starting a checkpoint.
    pub fn add(&mut self, started: Result<Fence>) {
        match started {
            Ok(saved) => self.pending.push_back(saved),
            Err(error) => self.note(Err(error)),
        }
    }

    /// Every rank calls this after each step. It does not wait for the disk.
    pub fn check(&mut self) -> Result<()> {
        while let Some(outcome) = self.pending.front().and_then(Fence::poll) {
            self.pending.pop_front();
            self.note(outcome);
        }
        self.read_reports()?;
        self.send_report()
    }

    /// Succeeds once every rank's checkpoints are on the disk.
    pub fn finish(mut self) -> Result<()> {
        let outcome = Fence::all(&self.pending).wait();
        self.note(outcome);
        self.send_report()?;
        self.read_reports()
    }

    fn note(&mut self, outcome: Result<()>) {
        self.failure = self.failure.take().or(outcome.err());
    }

    fn send_report(&mut self) -> Result<()> {
        let mut own = self.failure.as_ref().map(Error::to_string).unwrap_or_default().into_bytes();
        own.resize(REPORT_BYTES, 0);
        let device = self.world.device();
        let mut all = device.alloc(REPORT_BYTES * self.world.size())?;
        self.world.all_gather_into(&device.upload(own)?, &mut all)?;
        self.reports = Some(all.read()?);
        Ok(())
    }

    fn read_reports(&mut self) -> Result<()> {
        let Some(reports) = self.reports.take() else { return Ok(()) };
        for (rank, report) in reports.wait()?.chunks(REPORT_BYTES).enumerate() {
            let report = String::from_utf8_lossy(report);
            let cause = report.trim_end_matches('\0');
            if !cause.is_empty() {
                return Err(Error::user(format!(
                    "the checkpoint of rank {rank} has failed: {cause}"
                )));
            }
        }
        Ok(())
    }
}
