//! What a member needs before it goes from etcd 3.5 to 3.6.
//!
//! A member with no Raft snapshot replays its whole log at each start. On 3.6 it then meets the entry
//! for version 3.5, takes that for a downgrade, and writes a snapshot with the voters of that time.
//! From its next start on, it takes itself for the only voter, and accepts writes alone.

use std::fs;

use anyhow::Result;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;

use super::{Etcd, pod, version};

const WRITERS: usize = 16;
const ENTRIES_EACH: usize = 50;

/// Has the member write a Raft snapshot if the step to `next` needs one. etcd has no call for that, but
/// writes one after every `--snapshot-count` entries.
pub async fn prepare(etcd: &Etcd, present: &Pod, next: &Pod) -> Result<()> {
    while leaves_3_5(present, next) && !has_snapshot(present)? {
        try_join_all((0..WRITERS).map(|_| etcd.pad_log(ENTRIES_EACH))).await?;
    }
    Ok(())
}

fn leaves_3_5(present: &Pod, next: &Pod) -> bool {
    [present, next].map(|member| version::minor_of(pod::image(member)?))
        == [Some((3, 5)), Some((3, 6))]
}

fn has_snapshot(member: &Pod) -> Result<bool> {
    let mut files = fs::read_dir(pod::data_dir(member).join("member/snap"))?.flatten();
    Ok(files.any(|file| file.path().extension().is_some_and(|extension| extension == "snap")))
}
