//! Range checks on priority factors from edits, the store and the configuration.

use std::time::Duration;

use kuntur_config::Config;
use kuntur_matchmaker::Policy;
use kuntur_model::{AccountEdit, Now};
use kuntur_negotiator::Negotiator;
use kuntur_negotiator::store::{Change, Sqlite, Store, StoredState};
use kuntur_protocol::api::EditAccount;
use kuntur_protocol::credentials::PoolKey;

const START: Now = Now { wall: Duration::from_secs(1_800_000_000), monotonic: Duration::ZERO };

fn start_negotiator(stored: StoredState) -> Negotiator {
    Negotiator::new(Policy::new(&Config::parse("").unwrap()).unwrap(), PoolKey::new(&[7; 32]), stored, START)
}

fn edit_account(negotiator: &mut Negotiator, edit: AccountEdit) -> Result<(), String> {
    negotiator.edit_account(EditAccount { submitter: "ana".into(), edit }, START)
}

#[test]
fn an_edit_outside_the_range_is_refused() {
    let mut negotiator = start_negotiator(StoredState::default());
    for (edit, expected) in [
        (AccountEdit::Factor(1e308), "a priority factor must be from 1 to 1e12, not 1e308"),
        (AccountEdit::Factor(0.5), "a priority factor must be from 1 to 1e12, not 0.5"),
        (AccountEdit::Factor(f64::NAN), "a priority factor must be from 1 to 1e12, not NaN"),
        (AccountEdit::RealPriority(1e308), "a real priority must be from 0.5 to 1e12, not 1e308"),
    ] {
        assert_eq!(edit_account(&mut negotiator, edit), Err(expected.into()));
    }
    assert_eq!(edit_account(&mut negotiator, AccountEdit::Factor(1e12)), Ok(()));
}

#[test]
fn a_stored_value_above_the_range_counts_as_the_maximum() {
    let mut negotiator = start_negotiator(StoredState::default());
    edit_account(&mut negotiator, AccountEdit::Factor(2.0)).unwrap();
    let Some(Change::PutAccount(name, mut account, time)) = negotiator.stop(START).pop() else {
        panic!("the account is not stored")
    };
    account.factor = Some(1e308);
    account.average = 1e308;
    let mut store = Sqlite::in_memory().unwrap();
    store.commit(&[Change::PutAccount(name, account, time)]).unwrap();
    let account = start_negotiator(store.load().unwrap()).list_accounts(None, START).remove(0);
    assert_eq!([account.number("PriorityFactor"), account.number("Priority")], [Some(1e12), Some(1e24)]);
}

#[test]
fn a_configured_factor_outside_the_range_is_refused() {
    for knob in ["DEFAULT_PRIO_FACTOR", "GROUP_PRIO_FACTOR_lab", "NICE_USER_PRIO_FACTOR"] {
        let error = Config::parse(&format!("{knob} = 1e308")).err().unwrap().to_string();
        assert!(error.contains(knob) && error.contains("1 to 1000000000000"), "{error}");
    }
}
