//! The accounting rule: converts each submitter's usage, averaged over time, into a priority.

use std::time::Duration;

use kuntur_model::{AccountEdit, Now};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::error::InputError;
use crate::policy::{PriorityPolicy, check_range};
use crate::shares::SubmitterPriority;

/// An account without administrator settings expires once it has been unused for this long and its average usage is
/// below `NEGLIGIBLE_USAGE`.
const ACCOUNT_RETENTION_SECONDS: i64 = 90 * 24 * 3600;
const NEGLIGIBLE_USAGE: f64 = 1e-6;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);
const MAX_UNIX_TIME: f64 = 1e11;

/// A submitter's account, as it is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// The exponential moving average of usage, with the half-life `PRIORITY_HALFLIFE`.
    pub average: f64,
    /// Total usage, in slot weight times seconds.
    pub accumulated: f64,
    /// Total usage, in slots times seconds.
    #[serde(default)]
    pub accumulated_unweighted: f64,
    #[serde(default)]
    pub first_used: Option<i64>,
    pub last_used: Option<i64>,
    /// This field, `floor` and `ceiling` are set by an administrator.
    pub factor: Option<f64>,
    pub floor: f64,
    pub ceiling: Option<f64>,
}

impl Account {
    pub fn apply_edit(&mut self, edit: AccountEdit) -> Result<(), InputError> {
        let check_non_negative = |description, value: f64| {
            if value.is_finite() && value >= 0.0 { Ok(value) } else { Err(InputError::Negative { description, value }) }
        };
        let check_time = |time: i64| check_range("a Unix time", time as f64, 0.0..=MAX_UNIX_TIME).map(|_| Some(time));
        match edit {
            AccountEdit::Factor(factor) => {
                self.factor = Some(check_range("a priority factor", factor, PriorityPolicy::FACTOR_RANGE)?);
            }
            AccountEdit::RealPriority(real) => {
                self.average = check_range("a real priority", real, PriorityPolicy::REAL_PRIORITY_RANGE)?
                    - PriorityPolicy::MIN_REAL_PRIORITY;
            }
            AccountEdit::ResetUsage => {
                *self =
                    Account { average: 0.0, accumulated: 0.0, accumulated_unweighted: 0.0, first_used: None, ..*self };
            }
            AccountEdit::Floor(floor) => self.floor = check_non_negative("a floor", floor)?,
            AccountEdit::Ceiling(ceiling) => {
                self.ceiling = ceiling.map(|ceiling| check_non_negative("a ceiling", ceiling)).transpose()?
            }
            AccountEdit::WeightedUsage(usage) => self.accumulated = check_non_negative("usage", usage)?,
            AccountEdit::UnweightedUsage(usage) => self.accumulated_unweighted = check_non_negative("usage", usage)?,
            AccountEdit::FirstUsed(time) => self.first_used = check_time(time)?,
            AccountEdit::LastUsed(time) => self.last_used = check_time(time)?,
            AccountEdit::Delete => *self = Account::default(),
        }
        Ok(())
    }
}

/// An account as of the monotonic time `since`, and its constant `usage` and `slot_count` from then on.
#[derive(Clone, Default)]
struct ActiveAccount {
    account: Account,
    since: Duration,
    usage: f64,
    slot_count: i64,
}

impl ActiveAccount {
    /// Returns the account at `now`. Usage is constant between changes, so the result does not depend on how often it
    /// is computed.
    fn get_account_at(&self, now: Now, half_life: Duration) -> Account {
        let elapsed = now.monotonic.saturating_sub(self.since);
        let decay_factor = (-elapsed.div_duration_f64(half_life)).exp2();
        Account {
            average: self.account.average * decay_factor + self.usage * (1.0 - decay_factor),
            accumulated: self.account.accumulated + self.usage * elapsed.as_secs_f64(),
            accumulated_unweighted: self.account.accumulated_unweighted
                + self.slot_count as f64 * elapsed.as_secs_f64(),
            last_used: if self.usage > 0.0 { Some(now.unix()) } else { self.account.last_used },
            ..self.account
        }
    }
}

pub struct Accountant {
    policy: PriorityPolicy,
    accounts: FxHashMap<String, ActiveAccount>,
    /// The accounts that have changed, other than by decay, since they were last stored.
    unsaved: FxHashSet<String>,
    next_expiry: Duration,
}

impl Accountant {
    /// Restores the `stored` accounts, each with the wall-clock time of its last write. Usage since then counts as
    /// zero.
    pub fn new(policy: PriorityPolicy, stored: Vec<(String, Account, Duration)>, now: Now) -> Accountant {
        let restore_account = |(name, account, stored_at): (String, Account, Duration)| {
            let downtime = Now { monotonic: now.wall.saturating_sub(stored_at), ..now };
            let account =
                ActiveAccount { account, ..ActiveAccount::default() }.get_account_at(downtime, policy.half_life);
            (name, ActiveAccount { account, since: now.monotonic, ..ActiveAccount::default() })
        };
        let accounts = stored.into_iter().map(restore_account).collect();
        let next_expiry = now.monotonic + EXPIRY_INTERVAL;
        Accountant { accounts, unsaved: FxHashSet::default(), next_expiry, policy }
    }

    pub fn set_policy(&mut self, policy: PriorityPolicy, now: Now) {
        self.accrue_all(now);
        self.policy = policy;
    }

    pub fn accrue_all(&mut self, now: Now) {
        for name in self.accounts.keys().cloned().collect::<Vec<_>>() {
            self.accrue_usage(&name, now);
        }
    }

    pub fn set_usage(&mut self, submitter: &str, usage: f64, slot_count: i64, now: Now) {
        if self.accounts.get(submitter).map_or((0.0, 0), |active| (active.usage, active.slot_count))
            != (usage, slot_count)
        {
            let active = self.accrue_usage(submitter, now);
            active.usage = usage;
            active.slot_count = slot_count;
            if active.account.accumulated == 0.0 {
                active.account.first_used.get_or_insert(now.unix());
            }
        } else if usage > 0.0 && !self.unsaved.contains(submitter) {
            self.unsaved.insert(submitter.to_owned());
        }
    }

    /// After `AccountEdit::Delete`, the caller must delete the stored account.
    pub fn edit(&mut self, submitter: &str, edit: AccountEdit, now: Now) -> Result<(), InputError> {
        if matches!(edit, AccountEdit::ResetUsage | AccountEdit::Delete) && !self.has_account(submitter) {
            return Err(InputError::NoAccount(submitter.to_owned()));
        }
        if edit == AccountEdit::Delete {
            self.accounts.remove(submitter);
            self.unsaved.remove(submitter);
            return Ok(());
        }
        let mut account = self.get_account(submitter, now);
        account.apply_edit(edit)?;
        self.put_account(submitter, account, now);
        Ok(())
    }

    pub fn has_account(&self, submitter: &str) -> bool {
        self.accounts.contains_key(submitter)
    }

    pub fn put_account(&mut self, submitter: &str, account: Account, now: Now) {
        self.accrue_usage(submitter, now).account = account;
    }

    fn accrue_usage(&mut self, submitter: &str, now: Now) -> &mut ActiveAccount {
        self.unsaved.insert(submitter.to_owned());
        let active = self.accounts.entry(submitter.to_owned()).or_default();
        active.account = active.get_account_at(now, self.policy.half_life);
        active.since = now.monotonic;
        active
    }

    pub fn get_account(&self, submitter: &str, now: Now) -> Account {
        self.accounts.get(submitter).map_or_default(|active| active.get_account_at(now, self.policy.half_life))
    }

    /// Returns the real priority and the factor, whose product is the effective priority. A stored value above its
    /// range is clamped.
    pub fn get_real_priority_and_factor(&self, submitter: &str, account: &Account) -> (f64, f64) {
        let factor = account.factor.unwrap_or_else(|| self.policy.get_factor(submitter));
        let real = PriorityPolicy::MIN_REAL_PRIORITY + account.average;
        (real.min(*PriorityPolicy::REAL_PRIORITY_RANGE.end()), factor.min(*PriorityPolicy::FACTOR_RANGE.end()))
    }

    pub fn get_submitter_priority(&self, submitter: &str, now: Now) -> SubmitterPriority {
        let account = self.get_account(submitter, now);
        let (real, factor) = self.get_real_priority_and_factor(submitter, &account);
        SubmitterPriority { effective: real * factor, floor: account.floor, ceiling: account.ceiling }
    }

    /// Returns the names of all accounts or, if `since` is set, of those used after that Unix time.
    pub fn list_names(&self, since: Option<i64>) -> impl Iterator<Item = &str> {
        let is_recent = move |active: &ActiveAccount| active.usage > 0.0 || active.account.last_used > since;
        self.accounts.iter().filter(move |(_, active)| since.is_none() || is_recent(active)).map(|(name, _)| &**name)
    }

    pub fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    /// Removes the expired accounts and returns their names. Call it only when no account is unsaved.
    pub fn remove_expired(&mut self, now: Now) -> Vec<String> {
        if now.monotonic < self.next_expiry {
            return Vec::new();
        }
        self.next_expiry = now.monotonic + EXPIRY_INTERVAL;
        let expired = self.accounts.extract_if(|_, active| {
            let Account { average, last_used, factor, floor, ceiling, .. } =
                active.get_account_at(now, self.policy.half_life);
            let is_configured = factor.is_some() || floor > 0.0 || ceiling.is_some();
            !is_configured
                && average < NEGLIGIBLE_USAGE
                && last_used.is_none_or(|time| now.unix() - time > ACCOUNT_RETENTION_SECONDS)
        });
        expired.map(|(name, _)| name).collect()
    }

    /// Returns the accounts that must be stored, and marks them as saved.
    pub fn take_unsaved(&mut self, now: Now) -> Vec<(String, Account)> {
        std::mem::take(&mut self.unsaved).into_iter().map(|name| (name.clone(), self.get_account(&name, now))).collect()
    }
}
