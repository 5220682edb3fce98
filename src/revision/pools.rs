//! What a revision asks of the hosts of one pool.
//!
//! A move to another pool is a revision too, so that it gets a turn, a proof and an undo.

use anyhow::Result;
use k8s_openapi::api::core::v1::Taint;

use super::RevisionData;
use crate::assets::KubeletFiles;
use crate::config::CONTROL_PLANE;
use crate::config::pools::{CONTROL_PLANE_POOL, PoolSetting};

impl RevisionData {
    /// The pool that this revision has a host in. `recorded` is the one that its Host names.
    pub fn pool_of<'a>(&'a self, host: &str, recorded: &'a str) -> &'a str {
        let moved = self.moved.get(host).filter(|_| recorded != CONTROL_PLANE_POOL);
        moved.map_or(recorded, String::as_str)
    }

    /// A pool that the config does not name has no settings of its own.
    pub fn pool(&self, name: &str) -> PoolSetting {
        self.pools.get(name).map(|pool| pool.setting.clone()).unwrap_or_default()
    }

    pub fn kubelet_of(&self, pool: &str) -> &KubeletFiles {
        self.pools.get(pool).and_then(|pool| pool.kubelet.as_ref()).unwrap_or(&self.kubelet)
    }

    pub fn taints_of(&self, pool: &str) -> Result<Vec<Taint>> {
        self.pool(pool).parsed_taints()
    }

    /// Whether a new control-plane Node gets the usual taint. `asked` counts only if its pool does not say.
    pub fn has_usual_taint(&self, asked: bool) -> Result<bool> {
        let is_listed =
            self.taints_of(CONTROL_PLANE_POOL)?.iter().any(|it| it.key == CONTROL_PLANE);
        Ok(if self.replaces_usual_taint() { is_listed } else { asked })
    }

    /// Whether the pool `control-plane` has a list of taints, which then replaces the usual one.
    pub fn replaces_usual_taint(&self) -> bool {
        self.pool(CONTROL_PLANE_POOL).taints.is_some()
    }
}
