//! Redacts private attributes of other users' jobs. Constraints are evaluated after redaction, or they could leak the
//! values.

use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_model::{attr, redact_attribute};
use kuntur_protocol::credentials::{Identity, Role};

/// The default value redacts nothing.
#[derive(Default)]
pub struct Redaction {
    viewer: Option<String>,
    /// The last cluster ad, and its redacted copy if the viewer is not its owner.
    cached_cluster: Option<(Arc<Ad>, Option<Arc<Ad>>)>,
}

impl Redaction {
    pub fn for_viewer(viewer: &Identity) -> Redaction {
        Redaction { viewer: (viewer.role != Role::Admin).then(|| viewer.name.clone()), cached_cluster: None }
    }

    /// Redacts every job.
    pub fn for_other_users() -> Redaction {
        Redaction { viewer: Some(String::new()), cached_cluster: None }
    }

    /// Returns a redacted copy of `job`, or `None` if the viewer may see all of it.
    pub fn redact_job(&mut self, job: &Ad) -> Option<Ad> {
        let viewer = self.viewer.as_ref()?;
        let base = job.base()?;
        if self.cached_cluster.as_ref().is_none_or(|(cached_ad, _)| !Arc::ptr_eq(cached_ad, base)) {
            let has_other_owner = base.string(&*attr::OWNER).as_ref() != Some(viewer);
            self.cached_cluster = Some((base.clone(), has_other_owner.then(|| redact_layer(base).into())));
        }
        let redacted_base = self.cached_cluster.as_ref()?.1.clone()?;
        Some(redact_layer(job).with_base(redacted_base))
    }
}

fn redact_layer(layer: &Ad) -> Ad {
    let attributes = layer.own().filter(|(name, _)| !attr::PRIVATE.contains(name));
    attributes.map(|(name, expr)| (name, redact_attribute(name, expr).unwrap_or_else(|| expr.clone()))).collect()
}
