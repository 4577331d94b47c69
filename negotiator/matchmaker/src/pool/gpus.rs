//! A partitionable slot's GPUs, each modelled as a resource with an amount of 0 or 1.

use kuntur_classad::{Ad, Expr, Name, Value};
use kuntur_model::{attr, gpus};

/// The resource name and the properties of each GPU.
pub struct Gpus(Vec<(Name, Value)>);

impl Gpus {
    pub fn from_ad(slot: &Ad) -> Gpus {
        let to_named_gpu = |gpu: &Value| match gpu {
            Value::Ad(ad) => Some((gpus::get_resource_name(ad)?, gpu.clone())),
            _ => None,
        };
        let gpu_list = slot.value(&*attr::MACHINE_GPUS);
        Gpus(gpu_list.as_list().and_then(|gpu_list| gpu_list.iter().map(to_named_gpu).collect()).unwrap_or_default())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn list_names(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().map(|(name, _)| name)
    }

    pub fn list_advertised_amounts(&self, slot: &Ad) -> impl Iterator<Item = i64> {
        let available = slot.value(&*attr::AVAILABLE_GPUS);
        self.0.iter().map(move |(_, gpu)| available.as_list().is_some_and(|gpu_list| gpu_list.contains(gpu)).into())
    }

    /// Returns the value of `AvailableGPUs` for `free_amounts`.
    pub fn to_available_gpus(&self, free_amounts: impl Iterator<Item = i64>) -> Expr {
        self.0
            .iter()
            .zip(free_amounts)
            .filter(|(_, amount)| *amount > 0)
            .map(|((_, gpu), _)| gpu.clone())
            .collect::<Vec<_>>()
            .into()
    }
}
