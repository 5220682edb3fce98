//! What each command would do, as a [`Plan`](crate::rollout::Plan). A planner is a function of what
//! was found and of what is wanted, and has no effects.

pub mod agents;
pub mod apply;
mod found;
pub mod programs;
pub mod reboot;
pub mod rotate;
pub mod upgrade;

pub use self::found::Found;
