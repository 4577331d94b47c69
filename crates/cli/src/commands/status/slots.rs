//! The list of slots, and their totals by platform and state.

use std::collections::BTreeMap;
use std::io::{Write, stdout};

use anyhow::Result;
use jiff::Timestamp;
use kuntur_classad::Ad;

use super::Status;
use crate::condor_args::Dialect;
use crate::output::Align::{Left, Right};
use crate::output::{Table, View, text};

/// The attributes that [`SlotListView`] reads.
pub const PROJECTION: &str =
    "Name OpSys Arch State Activity Draining DrainReason LoadAvg Memory EnteredCurrentActivity RemoteUser";
/// The columns of `-state` and `-server`.
pub const STATE_COLUMNS: &str = "Name
    Cpus AS Cpu RIGHT
    Memory AS Mem RIGHT
    LoadAvg AS LoadAv RIGHT PRINTAS LOAD_AVG
    KeyboardIdle AS KbdIdle RIGHT PRINTAS TIME OR _
    State
    EnteredCurrentState AS StateTime RIGHT PRINTAS ELAPSED_TIME OR _
    Activity AS Activ
    EnteredCurrentActivity AS ActvtyTime RIGHT PRINTAS ELAPSED_TIME OR _";
pub const SERVER_COLUMNS: &str = "Name
    OpSys
    Arch
    LoadAvg AS LoadAv RIGHT PRINTAS LOAD_AVG
    Memory RIGHT
    Disk RIGHT
    Mips RIGHT OR _
    KFlops RIGHT OR _";
const STATES: [&str; 6] = ["Owner", "Claimed", "Unclaimed", "Matched", "Preempting", "Drained"];

/// The total slot count, followed by the count for each of `STATES`.
type StateCounts = [usize; 1 + STATES.len()];

pub struct SlotListView {
    table: Option<Table>,
    follows_table: bool,
    platforms: BTreeMap<String, StateCounts>,
    total: StateCounts,
    dialect: Dialect,
    suspended: usize,
    /// The machines that are draining, with the reasons.
    draining: BTreeMap<String, Option<String>>,
}

impl SlotListView {
    /// Returns a view that prints only the totals, after another view's table.
    pub fn for_summary(dialect: Dialect) -> SlotListView {
        SlotListView { follows_table: true, ..SlotListView::with_table(None, dialect) }
    }

    pub fn new(options: &Status, dialect: Dialect) -> SlotListView {
        let text_columns = ["Name", "OpSys", "Arch", "State", "Activity"].map(|title| (title, Left));
        let numeric_columns = ["LoadAv", "Mem", "ActvtyTime"].map(|title| (title, Right));
        let headings =
            text_columns.into_iter().chain(numeric_columns).chain(options.run.then_some(("RemoteUser", Left)));
        SlotListView::with_table((!options.total).then(|| Table::new(headings)), dialect)
    }

    fn with_table(table: Option<Table>, dialect: Dialect) -> SlotListView {
        SlotListView {
            follows_table: table.is_some(),
            table,
            platforms: BTreeMap::new(),
            total: StateCounts::default(),
            dialect,
            suspended: 0,
            draining: BTreeMap::new(),
        }
    }
}

impl View for SlotListView {
    fn add(&mut self, slot: &Ad) -> Result<()> {
        let get_text = |name: &str| slot.string(name).unwrap_or_else(|| "?".into());
        let [name, system, arch, state, activity] = ["Name", "OpSys", "Arch", "State", "Activity"].map(get_text);
        for counts in [self.platforms.entry(format!("{arch}/{system}")).or_default(), &mut self.total] {
            counts[0] += 1;
            if let Some(index) = STATES.iter().position(|counted_state| *counted_state == state) {
                counts[1 + index] += 1;
            }
        }
        self.suspended += usize::from(activity == "Suspended");
        if slot.holds("Draining") {
            let machine = name.split_once('@').map_or(name.as_str(), |(_, machine)| machine);
            self.draining.insert(machine.to_owned(), slot.string("DrainReason"));
        }
        let Some(table) = &mut self.table else { return Ok(()) };
        let load = format!("{:.3}", slot.number("LoadAvg").unwrap_or(0.0));
        let memory = slot.int("Memory").unwrap_or(0);
        let age =
            slot.int("EnteredCurrentActivity").map_or(0, |since| Timestamp::now().as_second().saturating_sub(since));
        let user = get_text("RemoteUser");
        Ok(table.add_row(&[
            &name,
            &system,
            &arch,
            &state,
            &activity,
            &load,
            &memory,
            &text::format_duration(age),
            &user,
        ])?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        if let Some(table) = self.table {
            table.finish()?.flush()?;
        }
        if self.follows_table {
            writeln!(stdout())?;
        }
        let mut totals = Table::new(["", "Total"].into_iter().chain(STATES).map(|title| (title, Right)));
        for (label, counts) in self.platforms.into_iter().chain([("Total".into(), self.total)]) {
            totals.add_cells([label].into_iter().chain(counts.map(|count| count.to_string())))?;
        }
        let mut out = totals.finish()?;
        if self.dialect == Dialect::Kuntur {
            for (machine, reason) in self.draining {
                let reason = reason.map_or_default(|reason| format!(": {reason}"));
                writeln!(out, "{}", text::escape_control_characters(&format!("{machine} is draining{reason}")))?;
            }
            if self.suspended > 0 {
                writeln!(out, "Suspended: {}", text::format_job_count(self.suspended))?;
            }
        }
        Ok(out.flush()?)
    }
}
