//! An administrator's changes to accounts. The next `flush` stores them.

use std::collections::BTreeMap;

use kuntur_matchmaker::Account;
use kuntur_model::{AccountEdit, Now};
use kuntur_protocol::api::{EditAccount, ImportAccounts};

use super::Negotiator;
use crate::store::Change;

impl Negotiator {
    pub fn edit_account(&mut self, EditAccount { submitter, edit }: EditAccount, now: Now) -> Result<(), String> {
        let submitter = self.resolve_submitter(submitter)?;
        self.accountant.edit(&submitter, edit, now).map_err(|error| error.to_string())?;
        if edit == AccountEdit::Delete {
            self.effects.changes.push(Change::DeleteAccount(submitter));
        }
        self.request_cycle_and_save(now);
        Ok(())
    }

    pub fn reset_all_usage(&mut self, now: Now) {
        for submitter in self.accountant.list_names(None).map(str::to_owned).collect::<Vec<_>>() {
            self.accountant.edit(&submitter, AccountEdit::ResetUsage, now).expect("the account exists");
        }
        self.request_cycle_and_save(now);
    }

    pub fn import_accounts(&mut self, request: ImportAccounts, now: Now) -> Result<(), String> {
        let mut accounts = BTreeMap::new();
        for (submitter, edits) in request.accounts {
            let submitter = self.resolve_submitter(submitter)?;
            if !request.replace && self.accountant.has_account(&submitter) {
                return Err(format!(
                    "{submitter} has an account already, so none was imported; -replace overwrites it"
                ));
            }
            let mut account = Account::default();
            for edit in edits {
                account.apply_edit(edit).map_err(|error| format!("no account was imported: {submitter}: {error}"))?;
            }
            // Such an account follows later changes of the default.
            account.factor.take_if(|factor| *factor == self.matchmaker.policy().priorities.get_factor(&submitter));
            if accounts.insert(submitter.clone(), account).is_some() {
                return Err(format!("no account was imported: there are two named {submitter}"));
            }
        }
        for (submitter, account) in accounts {
            self.accountant.put_account(&submitter, account, now);
        }
        self.request_cycle_and_save(now);
        Ok(())
    }

    /// Returns the name of the account that an administrator means by `submitter`.
    fn resolve_submitter(&self, submitter: String) -> Result<String, String> {
        let policy = self.matchmaker.policy();
        if submitter.is_empty()
            || submitter.contains(|character: char| character.is_whitespace() || character.is_control())
        {
            return Err(format!("{submitter:?} is not a valid submitter name"));
        }
        if policy.shares.groups.iter().any(|group| group.name.eq_ignore_ascii_case(&submitter)) {
            return Err(format!("{submitter} is a group; set its GROUP_ knobs, or name a user as {submitter}.USER"));
        }
        let submitter = if submitter.contains('@') { submitter } else { format!("{submitter}@{}", policy.uid_domain) };
        // A job that sets `AccountingGroup` directly can be charged to an account whose group has a different letter
        // case.
        Ok(if self.accountant.has_account(&submitter) {
            submitter
        } else {
            policy.shares.normalize_submitter(&submitter)
        })
    }

    fn request_cycle_and_save(&mut self, now: Now) {
        self.needs_cycle = true;
        self.next_save = now.monotonic;
    }
}
