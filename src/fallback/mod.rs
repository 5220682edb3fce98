//! The temporary control plane: what it is made from, when it runs, and how clients reach it.

pub mod copy;
mod copy_pod;
pub mod crash;
pub mod files;
mod health;
mod history;
pub mod proof;
pub mod report;
mod revisions;
pub mod rule;
mod spec;
mod specs;
pub mod uses;

pub use self::copy_pod::CopyPod;
pub use self::health::{Health, Prober};
pub use self::history::{Bar, History};
pub use self::revisions::Revisions;
pub use self::spec::{Data, Spec};
pub use self::specs::Specs;
