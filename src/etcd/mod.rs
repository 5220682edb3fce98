//! etcd: its client, its members, this host's pod, and restoring a snapshot.

mod client;
pub mod members;
pub mod pod;
pub mod quota;
pub mod restore;
pub mod scan;
pub mod snapshot;
pub mod upgrade;
pub mod version;

pub use self::client::{Etcd, Member, MemberStatus, peer_url};
