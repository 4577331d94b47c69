//! Lists the rows that changed since a given version, in time proportional to their number.

use std::num::NonZeroU32;

use super::Row;

/// A change counter. A row that never changed has version 0.
pub type Version = u64;

/// A doubly linked list of rows, ordered by their last change.
#[derive(Default)]
pub struct ChangeLog {
    versions: Vec<Version>,
    links: Vec<Links>,
    newest: Link,
    latest_version: Version,
}

/// A row number plus one, so that `None` needs no extra space.
type Link = Option<NonZeroU32>;

#[derive(Clone, Copy, Default)]
struct Links {
    older: Link,
    newer: Link,
}

fn to_row(link: NonZeroU32) -> Row {
    link.get() as Row - 1
}

impl ChangeLog {
    pub fn mark_changed(&mut self, row: Row) {
        self.remove_row(row);
        if row >= self.versions.len() {
            self.versions.resize(row + 1, 0);
            self.links.resize(row + 1, Links::default());
        }
        self.latest_version += 1;
        (self.versions[row], self.links[row]) = (self.latest_version, Links { older: self.newest, newer: None });
        if let Some(older) = std::mem::replace(&mut self.newest, NonZeroU32::new(row as u32 + 1)) {
            self.links[to_row(older)].newer = self.newest;
        }
    }

    /// Removes `row` from the log, as if it had never changed.
    pub fn remove_row(&mut self, row: Row) {
        let Some(1..) = self.versions.get_mut(row).map(std::mem::take) else { return };
        let Links { older, newer } = self.links[row];
        if let Some(older) = older {
            self.links[to_row(older)].newer = newer;
        }
        match newer {
            Some(newer) => self.links[to_row(newer)].older = older,
            None => self.newest = older,
        }
    }

    pub fn latest_version(&self) -> Version {
        self.latest_version
    }

    pub fn get_version(&self, row: Row) -> Version {
        self.versions.get(row).copied().unwrap_or(0)
    }

    /// Returns each row that changed after `version` once, newest first.
    pub fn list_changed_since(&self, version: Version) -> impl Iterator<Item = Row> {
        let rows = std::iter::successors(self.newest, |link| self.links[to_row(*link)].older).map(to_row);
        rows.take_while(move |row| self.versions[*row] > version)
    }
}
