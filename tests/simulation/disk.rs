//! The disks of a flash tier: they delay, reorder, fail and corrupt, as the seed decides.
//!
//! A read takes its bytes only when it ends. So if its extent were used again meanwhile, it would find damage.

use std::sync::Arc;

use fastrand::Rng;
use shardcached::base::flash::Settings;
use shardcached::config::Config;
use shardcached::shard::Job;
use shardcached::store::Pool;
use shardcached::store::flash::{BLOCK_BYTES, Flash, Layout};
use shardcached::sys::ring::ReadTarget;

use crate::cluster::Cluster;
use crate::scenario::Dice;

/// Rates are "one in so many", and zero is never.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskPlan {
    /// Zero for a server without a flash tier.
    pub devices: usize,
    pub extents_each: u64,
    pub slot_bytes: u64,
    pub settings: Settings,
    pub error_rate: u32,
    pub damage_rate: u32,
    pub short_read_rate: u32,
    pub stall_rate: u32,
}

pub fn cluster_with_disk(config: Config, shards: usize, plan: DiskPlan) -> (Cluster, Disk) {
    let pool = Pool::new(config.memory_bytes, shards, false, 1);
    let disk = Disk::new(plan, &pool, config.evictions);
    (Cluster::with_pool(config, pool, None), disk)
}

pub struct Disk {
    plan: DiskPlan,
    flash: Option<Arc<Flash>>,
    files: Vec<Vec<u8>>,
    reads: Vec<(usize, Box<Job>)>,
    /// A device that ends no write, and one that ends no read.
    pub hangs_writes: Option<usize>,
    pub hangs_reads: Option<usize>,
    pub has_lost_data: bool,
    /// Reads that ended after their extent had been chosen for reclaiming.
    pub reads_of_victims: u64,
}

impl Disk {
    pub fn new(plan: DiskPlan, pool: &Pool, evicts: bool) -> Self {
        let sizes = vec![plan.extents_each * plan.slot_bytes; plan.devices];
        let flash = (plan.devices > 0).then(|| {
            let flash =
                Arc::new(Flash::new(Layout::new(&sizes, plan.slot_bytes).unwrap(), plan.settings, evicts));
            flash.begin(&[], Vec::new());
            flash.end_inheritance();
            pool.set_flash(Arc::clone(&flash));
            flash
        });
        let files = sizes.iter().map(|&size| vec![0; size as usize]).collect();
        Self {
            plan,
            flash,
            files,
            reads: Vec::new(),
            hangs_writes: None,
            hangs_reads: None,
            has_lost_data: false,
            reads_of_victims: 0,
        }
    }

    pub fn wipe(&mut self) {
        self.files.iter_mut().for_each(|file| file.fill(0));
    }

    /// Ends a write, and some of the reads in any order.
    pub fn step(&mut self, cluster: &mut Cluster, random: &mut Rng) {
        self.write(random.usize(..self.files.len()), cluster, random);
        self.reads.append(&mut cluster.flash_jobs);
        for _ in 0..random.usize(..=self.reads.len()) {
            let read = self.reads.swap_remove(random.usize(..self.reads.len()));
            self.read(read, cluster, random);
        }
    }

    /// Ends all that is under way. False if there was nothing.
    pub fn finish(&mut self, cluster: &mut Cluster, random: &mut Rng) -> bool {
        let has_written = self.finish_writes(cluster, random);
        self.finish_reads(cluster, random) || has_written
    }

    fn finish_writes(&mut self, cluster: &mut Cluster, random: &mut Rng) -> bool {
        let devices = 0..self.files.len();
        devices.map(|device| (0..).take_while(|_| self.write(device, cluster, random)).count()).sum::<usize>()
            > 0
    }

    fn finish_reads(&mut self, cluster: &mut Cluster, random: &mut Rng) -> bool {
        self.reads.append(&mut cluster.flash_jobs);
        let is_answered = |(_, job): &mut (_, Box<Job>)| self.hangs_reads != Some(job.place().0);
        let reads: Vec<_> = self.reads.extract_if(.., is_answered).collect();
        reads.into_iter().map(|read| self.read(read, cluster, random)).count() > 0
    }

    /// One pass of the loop of a device's thread. False if that thread would now sleep.
    fn write(&mut self, device: usize, cluster: &mut Cluster, random: &mut Rng) -> bool {
        let (flash, now_micros) = (self.flash.as_ref().unwrap(), cluster.now().micros);
        if self.hangs_writes == Some(device) {
            return false;
        }
        let has_victim = flash.plan(now_micros);
        if has_victim {
            (0..cluster.shards()).for_each(|shard| cluster.wake(shard));
        }
        let Some((batch, offset)) = flash.next_write(device) else { return has_victim };
        let (bytes, has_failed) = (batch.bytes(), random.one_in(self.plan.error_rate * 10));
        assert!([bytes.as_ptr().addr(), bytes.len(), offset as usize].iter().all(|n| n % BLOCK_BYTES == 0));
        let place = &mut self.files[device][offset as usize..][..bytes.len()];
        if !has_failed {
            place.copy_from_slice(bytes);
        }
        let is_damaged = random.one_in(self.plan.damage_rate);
        if is_damaged {
            place[random.usize(..bytes.len())] ^= 1 << random.u8(..8);
        }
        self.has_lost_data |= has_failed || is_damaged;
        flash.finish_write(batch, has_failed, now_micros);
        true
    }

    fn read(&mut self, (shard, mut job): (usize, Box<Job>), cluster: &mut Cluster, random: &mut Rng) {
        let (flash, (device, offset)) = (self.flash.as_ref().unwrap(), job.place());
        let layout = flash.layout();
        let start = flash.victim().map(|victim| layout.place(layout.address(victim.extent, 0)));
        self.reads_of_victims += u64::from(start.is_some_and(|(own, start)| {
            own == device && (start..start + layout.extent_bytes() as u64).contains(&offset)
        }));
        let parts_max = if random.one_in(self.plan.short_read_rate) { 1 } else { usize::MAX };
        let mut len = 0;
        for part in job.parts().take(parts_max) {
            assert!([part.as_ptr().addr(), part.len(), offset as usize].iter().all(|n| n % BLOCK_BYTES == 0));
            part.copy_from_slice(&self.files[device][offset as usize + len..][..part.len()]);
            len += part.len();
        }
        cluster.return_flash_job(shard, job, (!random.one_in(self.plan.error_rate)).then_some(len));
    }
}
