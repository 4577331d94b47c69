//! A seccomp filter that prevents a job from connecting to Unix sockets, for kernels whose Landlock cannot restrict
//! them. Through systemd's or MUNGE's socket, a job could run commands outside its sandbox.

use std::collections::BTreeMap;
use std::env::consts::ARCH;

use nix::libc::{self, AF_UNIX, EACCES, SOCK_DGRAM, SOCK_RAW};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};

/// The bits of a socket's type that are not flags.
const SOCKET_TYPE_MASK: u64 = 0xf;
/// On x86-64, each system call has a second number with this bit set.
const X32_SYSCALL_BIT: i64 = 1 << 30;

pub fn build_unix_socket_filter() -> Result<BpfProgram, BackendError> {
    let build_rule = |argument, operator, value: i32| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value as u64)?])
    };
    let denied = [
        (libc::SYS_socket, vec![build_rule(0, Eq, AF_UNIX)?]),
        // Unlike a stream pair, these sockets can be connected to another address.
        (
            libc::SYS_socketpair,
            vec![
                build_rule(1, MaskedEq(SOCKET_TYPE_MASK), SOCK_DGRAM)?,
                build_rule(1, MaskedEq(SOCKET_TYPE_MASK), SOCK_RAW)?,
            ],
        ),
        // io_uring can create sockets without calling `socket`.
        (libc::SYS_io_uring_setup, Vec::new()),
    ];
    let x32_denied = denied.clone().map(|(syscall, rules)| (syscall | X32_SYSCALL_BIT, rules));
    let denied = BTreeMap::from_iter(denied.into_iter().chain(x32_denied));
    SeccompFilter::new(denied, SeccompAction::Allow, SeccompAction::Errno(EACCES as u32), ARCH.try_into()?)?.try_into()
}
