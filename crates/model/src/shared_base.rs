//! Stores the similar slot ads of one machine as small layers over a shared base.

use std::sync::Arc;

use kuntur_classad::Ad;

/// Returns `ad` as a layer over `base` that has only the attributes that differ. A layer cannot remove an attribute, so
/// if `ad` lacks one of `base`, or there is no `base`, it becomes the base of an empty layer.
pub fn share_base(ad: &Ad, base: Option<&Arc<Ad>>) -> Ad {
    let is_layer_over = |base: &Arc<Ad>| ad.base().is_some_and(|own_base| Arc::ptr_eq(own_base, base));
    let (attributes, base): (Vec<_>, _) = match base {
        Some(base) if is_layer_over(base) => (ad.own().collect(), base),
        Some(base) if base.iter().all(|(name, _)| ad.contains(name)) => {
            (ad.iter().filter(|(name, expr)| base.get(*name) != Some(expr)).collect(), base)
        }
        _ => return Ad::over(Arc::new(ad.flattened())),
    };
    attributes.into_iter().map(|(name, expr)| (name, expr.clone())).collect::<Ad>().with_base(base.clone())
}
