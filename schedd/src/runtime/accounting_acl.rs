//! Authorizes the accounts that a submission charges. Users may always charge their own account, and the configuration
//! allows others.

use std::collections::HashSet;

use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_model::NICE_GROUP;
use kuntur_model::attr::ACCOUNTING;
use kuntur_protocol::ApiError;
use kuntur_protocol::api::SubmitRequest;
use kuntur_protocol::credentials::{Identity, Role};
use nix::unistd::Group;

use super::routes::RouteState;
use crate::Users;
use crate::state::fold_submission;

pub(super) async fn authorize_accounts(
    state: &RouteState,
    caller: &Identity,
    mut submit: SubmitRequest,
) -> Result<SubmitRequest, ApiError> {
    if caller.role == Role::Admin {
        return Ok(submit);
    }
    let config = state.call(|schedd, _| Ok(schedd.config().clone())).await?;
    let authorizer = AccountAuthorizer { user_name: caller.name.clone(), users: state.users.clone(), config };
    let now = state.clock.now();
    let fold_and_authorize = move || {
        fold_submission(&mut submit, &authorizer.user_name, now).map_err(ApiError::BadRequest)?;
        authorizer.authorize_submission(&submit).map(|()| submit).map_err(ApiError::Forbidden)
    };
    tokio::task::spawn_blocking(fold_and_authorize).await.map_err(|_| ApiError::stopping())?
}

struct AccountAuthorizer {
    user_name: String,
    users: Users,
    config: Config,
}

impl AccountAuthorizer {
    fn authorize_submission(&self, submit: &SubmitRequest) -> Result<(), String> {
        let mut authorized = HashSet::new();
        for (job, cluster_ad) in
            submit.clusters.iter().flat_map(|cluster| cluster.jobs.iter().map(|job| (job, &cluster.ad)))
        {
            let [account, group, user] = ACCOUNTING.map(|name| get_string_literal(name, job, cluster_ad));
            let accounting = (account?, group?, user?);
            if authorized.insert(accounting) {
                self.authorize_account(accounting)?;
            }
        }
        Ok(())
    }

    /// Checks that the user may charge `account`. Machine policies read `group` and `user`, so they must be consistent
    /// with it.
    fn authorize_account(
        &self,
        (account, group, user): (Option<&str>, Option<&str>, Option<&str>),
    ) -> Result<(), String> {
        let account = account.unwrap_or(&self.user_name);
        let is_account_group =
            |group| account.strip_prefix(group).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        let is_account_user =
            |user| account.strip_suffix(user).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        if !group.is_none_or(is_account_group)
            || !user.is_none_or(|user| user == self.user_name || is_account_user(user))
        {
            return Err(format!(
                "AcctGroup and AcctGroupUser must be parts of the account {account:?}; set accounting_group instead"
            ));
        }
        let own_group = account.strip_suffix(&self.user_name).and_then(|rest| rest.strip_suffix('.'));
        let is_allowed = account == self.user_name
            // Jobs in `NICE_GROUP` have the lowest priority, so every user may charge it.
            || own_group.is_some_and(|group| group == NICE_GROUP || self.is_listed_in(&self.find_charge_knob(group)))
            || self.is_listed_in(&self.find_charge_knob(account))
            || self.is_listed_in("TRUSTED_SUBMITTERS");
        is_allowed.ok_or_else(|| {
            let name = &self.user_name;
            let knob = self.find_charge_knob(own_group.unwrap_or(account));
            let knob = knob.escape_debug();
            format!("{name} may not charge {account:?}; an administrator can add {name} to the schedd's {knob} and run `kuntur reconfig` on the manager")
        })
    }

    /// Returns the knob that lists who may charge `name`. A group in `GROUP_NAMES` with no knob of its own has that of
    /// its nearest ancestor. Other names inherit nothing, or a user could invent accounts with no past usage.
    fn find_charge_knob(&self, name: &str) -> String {
        let is_group = self.config.get_list("GROUP_NAMES").iter().any(|group| group.eq_ignore_ascii_case(name));
        let ancestors = name.rmatch_indices('.').map(|(end, _)| &name[..end]).filter(|_| is_group);
        let format_knob = |name: &str| format!("MAY_CHARGE_{name}");
        let mut knobs = [name].into_iter().chain(ancestors).map(format_knob);
        knobs.find(|knob| self.config.is_set(knob)).unwrap_or_else(|| format_knob(name))
    }

    fn is_listed_in(&self, knob: &str) -> bool {
        let is_member = |group: &str| {
            let group_and_user =
                Group::from_name(group).ok().flatten().zip(self.users.find_user(&self.user_name).ok().flatten());
            group_and_user.is_some_and(|(group, user)| user.groups.contains(&group.gid.as_raw()))
        };
        self.config
            .get_list(knob)
            .iter()
            .any(|item| item == "*" || *item == self.user_name || item.strip_prefix('@').is_some_and(is_member))
    }
}

/// Returns the string value of attribute `name`. Other expressions are rejected, because their value could change after
/// authorization.
fn get_string_literal<'a>(name: &str, job: &'a Ad, cluster_ad: &'a Ad) -> Result<Option<&'a str>, String> {
    match job.get(name).or_else(|| cluster_ad.get(name)).map(|expr| expr.as_literal()) {
        None | Some(Some(kuntur_classad::Value::Undefined)) => Ok(None),
        Some(literal) => {
            literal.and_then(|value| value.as_str()).map(Some).ok_or_else(|| format!("{name} must be a string literal"))
        }
    }
}
