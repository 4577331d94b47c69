//! Quantities of a machine's resources.

/// An amount of one resource. If its units have ids, `ids` has one for each unit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResourceQuantity {
    pub amount: i64,
    pub ids: Option<Vec<String>>,
}

impl ResourceQuantity {
    pub fn from_count(amount: i64) -> ResourceQuantity {
        ResourceQuantity { amount, ids: None }
    }

    pub fn from_ids(ids: Vec<String>) -> ResourceQuantity {
        ResourceQuantity { amount: ids.len() as i64, ids: Some(ids) }
    }
}

/// A quantity of each machine resource, in the order of `Resources`. A slot's inventory ends with one entry for each
/// GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct ResourceInventory(pub Vec<ResourceQuantity>);

impl ResourceInventory {
    /// Removes and returns `amounts`. Panics if an amount exceeds the number of ids.
    pub fn allocate(&mut self, amounts: &[i64]) -> ResourceInventory {
        let split = |(quantity, &amount): (&mut ResourceQuantity, &i64)| {
            quantity.amount -= amount;
            ResourceQuantity { amount, ids: quantity.ids.as_mut().map(|ids| ids.drain(..amount as usize).collect()) }
        };
        ResourceInventory(self.0.iter_mut().zip(amounts).map(split).collect())
    }

    pub fn release(&mut self, allocated: ResourceInventory) {
        for (quantity, allocated) in self.0.iter_mut().zip(allocated.0) {
            quantity.amount += allocated.amount;
            if let Some(ids) = &mut quantity.ids {
                ids.extend(allocated.ids.into_iter().flatten());
                ids.sort();
            }
        }
    }
}
