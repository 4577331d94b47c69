//! Builds the negotiator's own ad, and the ads of the slots whose jobs are being preempted.

use kuntur_classad::Ad;
use kuntur_model::{Now, version};

use super::Negotiator;

impl Negotiator {
    /// Returns the attributes of `api::NegotiatorQuery` that need no runtime. Every change starts a cycle, so the
    /// current counts are those of the last one.
    pub(crate) fn build_ad(&self, now: Now) -> Ad {
        let accounts = 0..self.matchmaker.usage_tracker().accounts.len();
        let idle_counts: Vec<_> = accounts.map(|account| self.matchmaker.count_idle_jobs(account) as i64).collect();
        let stats = &self.stats;
        let mut ad = version::get_attributes()
            .with("MyType", "Negotiator")
            .with("UidDomain", self.matchmaker.policy().uid_domain.as_str());
        ad.extend([
            ("MyCurrentTime", now.unix()),
            ("DaemonStartTime", stats.start_time),
            ("DaemonLastReconfigTime", stats.reconfig_time),
            ("NumCycles", stats.cycle_count as i64),
            ("NumMatches", stats.match_count as i64),
            ("NumPreemptions", (stats.rank_preemption_count + stats.priority_preemption_count) as i64),
        ]);
        let last_cycle = [
            ("Time", stats.last_cycle_time),
            ("Period", stats.last_cycle_period),
            ("Matches", stats.last_cycle_match_count as i64),
            ("NumIdleJobs", idle_counts.iter().sum()),
            ("ActiveSubmitterCount", idle_counts.iter().filter(|count| **count > 0).count() as i64),
            ("NumSchedulers", self.schedds.len() as i64),
            ("TotalSlots", self.collector.list_ads_after("").count() as i64),
        ];
        for (name, value) in last_cycle {
            ad.set(format!("LastNegotiationCycle{name}0").as_str(), value);
        }
        ad
    }

    /// Returns the ads that `api::VictimsQuery` describes.
    pub fn list_victims(&self) -> Vec<Ad> {
        let mut ads = Vec::new();
        for claim in self.matches.list_waiting_claims() {
            let Some(job) = self.matches.jobs.get(&claim.id) else { continue };
            for (victim, _) in &claim.info.victims {
                let slot = self.matchmaker.get_claim_slot(*victim).and_then(|slot| self.collector.get_ad(slot));
                ads.extend(slot.map(|slot| {
                    Ad::over(slot.clone())
                        .with("PreemptingJobId", job.id.to_string())
                        .with("PreemptingScheddName", claim.schedd.as_str())
                }));
            }
        }
        ads
    }
}
