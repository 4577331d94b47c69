//! Layering does not affect an ad's observable behaviour.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use kuntur_classad::{Ad, Expr, Name, Value};

use crate::parse_ad;

type Model = BTreeMap<Name, Expr>;

fn apply_random_change(rng: &mut fastrand::Rng, ad: &mut Ad, model: &mut Model) {
    let name = Name::from(rng.choice(["a", "A", "b", "c", "LongerName", "longername"]).unwrap());
    match rng.u8(..5) {
        0 => assert_eq!(ad.remove(name.as_str()), model.remove(&name)),
        1 | 2 => *ad = Ad::over(Arc::new(ad.clone())),
        _ => {
            let expr = Expr::from(rng.i64(0..2));
            ad.set(&name, expr.clone());
            model.insert(name, expr);
        }
    }
}

#[test]
fn layered_ads_behave_as_plain_maps() {
    let mut rng = fastrand::Rng::with_seed(1);
    let hasher = RandomState::new();
    let mut ad = Ad::new();
    let mut model = Model::new();
    for _ in 0..3000 {
        let earlier = ad.clone();
        let earlier_model = model.clone();
        for _ in 0..rng.u8(..4) {
            apply_random_change(&mut rng, &mut ad, &mut model);
        }

        assert_eq!(ad.iter().map(|(name, expr)| (name.clone(), expr.clone())).collect::<Model>(), model);
        assert_eq!((ad.len(), ad.iter().count(), ad.is_empty()), (model.len(), model.len(), model.is_empty()));
        let plain: Ad = model.clone().into_iter().collect();
        assert_eq!((&ad, hasher.hash_one(&ad)), (&plain, hasher.hash_one(&plain)));

        let all: Model = model.clone().into_iter().chain(earlier_model.clone()).collect();
        let expected: Vec<_> = all.keys().filter(|name| model.get(name) != earlier_model.get(name)).collect();
        let mut differences: Vec<_> = ad.differences(&earlier).collect();
        differences.sort();
        assert_eq!(differences, expected);
    }
}

#[test]
fn base_attributes_are_evaluated_in_the_top_layer() {
    let job = Ad::over(Arc::new(parse_ad("Cpus = 1\nMemory = Cpus * 1024"))).with("Proc", 3).with("CPUS", 4);
    assert_eq!(job.to_string(), "[ Cpus = 4; Memory = Cpus * 1024; Proc = 3 ]");
    assert_eq!(job.int("memory"), Some(4096));
    assert_eq!(job.own_ad().value("Memory"), Value::Undefined);
}

#[test]
fn ads_with_the_same_names_keep_their_own_spelling() {
    assert_eq!([parse_ad("cpus = 1"), parse_ad("CPUS = 1")].map(|ad| ad.to_string()), ["[ cpus = 1 ]", "[ CPUS = 1 ]"]);
}
