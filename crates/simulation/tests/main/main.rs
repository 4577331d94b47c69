mod accounts;
mod classes;
mod moves;
mod preemption;
mod random;
mod rig;
mod shares;
mod wide;
