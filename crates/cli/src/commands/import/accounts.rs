//! Converts the output of `condor_userprio -long` to accounts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kuntur_analysis::split_accounts;
use kuntur_classad::{Ad, Value};
use kuntur_matchmaker::PriorityPolicy;
use kuntur_model::AccountEdit;
use kuntur_model::format::format_count;
use kuntur_protocol::api::{ImportAccounts, NegotiatorQuery};

use super::DomainMapper;
use crate::ad_files::scan_ads;
use crate::commands::create_client;

/// HTCondor prints an effective priority with six digits, so a real priority can appear to be below its minimum.
const PRIORITY_TOLERANCE: f64 = 1e-4;

/// Returns the line that reports the result.
pub async fn import_accounts(paths: &[PathBuf], mapper: &mut DomainMapper, replace: bool) -> Result<String> {
    let client = create_client()?;
    let negotiator = client.collect_ads(&NegotiatorQuery).await?;
    mapper.pool_domain =
        negotiator.iter().find_map(|ad| ad.string("UidDomain")).context("the pool has no UID_DOMAIN")?;
    let mut accounts = Vec::new();
    let mut original_names = BTreeMap::new();
    for path in paths {
        for (name, ad) in read_accounts(path)? {
            let mut convert = || {
                let submitter = mapper.map_name(&name)?;
                if let Some(other_name) = original_names.insert(submitter.clone(), name.clone()) {
                    bail!("it and {other_name:?} would both become {submitter:?}");
                }
                Ok((submitter, convert_account(&ad)?))
            };
            accounts.push(convert().with_context(|| format!("{}: account {name:?}", path.display()))?);
        }
    }
    let account_count = accounts.len();
    client.call(&ImportAccounts { accounts, replace }).await?;
    Ok(format!("Imported {}", format_count(account_count, "account")))
}

/// Returns the name and the ad of each user. A group's record is omitted, because it only sums those of its users.
fn read_accounts(path: &Path) -> Result<Vec<(String, Ad)>> {
    let mut users = Vec::new();
    let summary = scan_ads(path, |ad| {
        let expected_count = ad.int("NumSubmittors");
        let records = split_accounts(ad);
        let count = records.len();
        if let Some(expected_count) = expected_count.filter(|expected_count| *expected_count != count as i64) {
            bail!("NumSubmittors is {expected_count}, but there are {count} records");
        }
        for record in records.into_iter().filter(|record| !record.holds("IsAccountingGroup")) {
            users.push((record.string("Name").context("a record has no Name")?, record));
        }
        Ok(())
    })?;
    ensure!(!summary.is_truncated, "{} is truncated, or lacks the line break at its end", path.display());
    ensure!(!users.is_empty(), "{} has no accounts; save `condor_userprio -allusers -long`", path.display());
    Ok(users)
}

fn convert_account(ad: &Ad) -> Result<Vec<AccountEdit>> {
    let get_optional = |name: &str| match ad.value(name) {
        Value::Undefined => Ok(None),
        value => match value.as_number().filter(|number| number.is_finite()) {
            Some(number) => Ok(Some(number)),
            None => bail!("{name} must be a number, not {value}"),
        },
    };
    let get_required = |name: &str| get_optional(name)?.with_context(|| format!("{name} is missing"));
    let factor = get_required("PriorityFactor")?;
    let mut real_priority = get_required("Priority")? / factor;
    if (real_priority - PriorityPolicy::MIN_REAL_PRIORITY).abs() < PRIORITY_TOLERANCE {
        real_priority = real_priority.max(PriorityPolicy::MIN_REAL_PRIORITY);
    }
    ensure!(real_priority.is_finite(), "PriorityFactor must be at least 1, not {factor}");
    let mut edits = vec![
        AccountEdit::Factor(factor),
        AccountEdit::RealPriority(real_priority),
        AccountEdit::WeightedUsage(get_required("WeightedAccumulatedUsage")?),
        AccountEdit::Ceiling(get_optional("Ceiling")?.filter(|ceiling| *ceiling >= 0.0)),
    ];
    edits.extend(get_optional("AccumulatedUsage")?.map(AccountEdit::UnweightedUsage));
    edits.extend(get_optional("Floor")?.map(AccountEdit::Floor));
    let get_time = |name| anyhow::Ok(get_optional(name)?.map(|time| time as i64).filter(|time| *time > 0));
    edits.extend(get_time("BeginUsageTime")?.map(AccountEdit::FirstUsed));
    edits.extend(get_time("LastUsageTime")?.map(AccountEdit::LastUsed));
    Ok(edits)
}
