//! Users whom an administrator has disabled. They cannot submit, and their jobs do not start, whatever account they are
//! charged to. Running jobs continue.

use std::collections::BTreeMap;

use kuntur_classad::Ad;
use kuntur_model::attr;
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{EditUser, JobSelector};

use super::{MIN_JOB_ID, Schedd};
use crate::store::Change;

const MAX_TEXT_BYTES: usize = 1000;

impl Schedd {
    pub fn edit_user(&mut self, EditUser { name, disable_reason }: EditUser) -> Result<(), ApiError> {
        if name.is_empty() || name.contains(|character: char| character.is_whitespace() || character.is_control()) {
            return Err(ApiError::BadRequest(format!("{name:?} is not a valid user name")));
        }
        if name.len().max(disable_reason.as_ref().map_or(0, String::len)) > MAX_TEXT_BYTES {
            return Err(ApiError::BadRequest(format!("a name or a reason may have at most {MAX_TEXT_BYTES} bytes")));
        }
        match &disable_reason {
            Some(reason) => self.queue.disabled_users.insert(name.clone(), reason.clone()),
            None => self.queue.disabled_users.remove(&name),
        };
        let is_disabled = disable_reason.is_some();
        let selectors = [JobSelector::Owner(name.clone())];
        let jobs =
            self.queue.select_jobs(&selectors, MIN_JOB_ID).filter(|(_, job)| job.is_owner_disabled != is_disabled);
        for id in jobs.map(|(id, _)| id).collect::<Vec<_>>() {
            self.recall_job(id);
            self.queue.edit(id, |job| job.is_owner_disabled = is_disabled);
        }
        self.effects.changes.push(Change::SetUserDisabled { name, reason: disable_reason });
        Ok(())
    }

    pub(in crate::state) fn check_user_enabled(&self, name: &str) -> Result<(), ApiError> {
        match self.queue.disabled_users.get(name) {
            Some(reason) => Err(ApiError::Forbidden(format!("{name} may not submit jobs: {reason}"))),
            None => Ok(()),
        }
    }

    /// Returns the ads that `UsersQuery` describes.
    pub fn list_user_ads(&self) -> Vec<Ad> {
        let mut ads = BTreeMap::new();
        for ad in self.list_owner_ads() {
            ads.insert(ad.string(&*attr::NAME).unwrap_or_default(), ad.with("Enabled", true));
        }
        for (name, reason) in &self.queue.disabled_users {
            let ad = ads.entry(name.clone()).or_insert_with(|| Ad::new().with(&*attr::NAME, name.as_str()));
            ad.set("Enabled", false);
            ad.set("DisableReason", reason.as_str());
        }
        ads.into_values().collect()
    }
}
