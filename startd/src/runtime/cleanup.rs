//! Removes the files and System V IPC objects that a job has left outside its scratch directory.

use std::os::unix::fs::MetadataExt;
use std::{fs, io, ptr};

use kuntur_model::UnixUser;
use nix::libc::{self, IPC_RMID};

use crate::starter::scratch;

const WORLD_WRITABLE_DIRECTORIES: [&str; 5] = ["/tmp", "/var/tmp", "/dev/shm", "/dev/mqueue", "/run/lock"];

/// Deletes the IPC objects of `user` and their files in world-writable directories, with that user's privileges.
pub fn remove_user_files(user: &UnixUser) -> io::Result<()> {
    user.run_as(|| {
        remove_system_v_objects(user.uid);
        let entries = WORLD_WRITABLE_DIRECTORIES.into_iter().flat_map(fs::read_dir).flatten().flatten();
        let mut user_entries = entries.filter(|entry| entry.metadata().is_ok_and(|file| file.uid() == user.uid));
        user_entries.try_for_each(|entry| scratch::remove(&entry.path()))
    })?
}

#[allow(unsafe_code)]
fn remove_system_v_objects(uid: u32) {
    // SAFETY: `IPC_RMID` does not dereference the pointer argument.
    unsafe {
        for id in list_ipc_ids(uid, "shm") {
            libc::shmctl(id, IPC_RMID, ptr::null_mut());
        }
        for id in list_ipc_ids(uid, "msg") {
            libc::msgctl(id, IPC_RMID, ptr::null_mut());
        }
        for id in list_ipc_ids(uid, "sem") {
            libc::semctl(id, 0, IPC_RMID);
        }
    }
}

/// Returns the ids of the IPC objects of `kind` that `uid` created.
fn list_ipc_ids(uid: u32, kind: &str) -> Vec<i32> {
    let table = fs::read_to_string(format!("/proc/sysvipc/{kind}")).unwrap_or_default();
    let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let headings = rows.next().unwrap_or_default();
    let Some(creator_column) = headings.iter().position(|heading| *heading == "cuid") else { return Vec::new() };
    let user_rows = rows.filter(|row| row.get(creator_column).is_some_and(|text| text.parse() == Ok(uid)));
    user_rows.filter_map(|row| row.get(1)?.parse().ok()).collect()
}
