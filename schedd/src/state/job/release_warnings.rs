//! Warns about the release of a job that is likely to be held again.

use kuntur_classad::Ad;
use kuntur_model::hold_code;

/// Returns a warning if the released `job` exceeded a resource limit, and still requests no more than that run had.
pub fn get_release_warning(job: &Ad) -> Option<String> {
    let resource = match (job.int("LastHoldReasonCode")?, job.int("LastHoldReasonSubCode")?) {
        (hold_code::OUT_OF_RESOURCES, hold_code::OUT_OF_MEMORY) => "Memory",
        (hold_code::OUT_OF_RESOURCES, hold_code::OUT_OF_DISK) => "Disk",
        _ => return None,
    };
    let request = job.number(format!("Request{resource}").as_str())?;
    let last_limit = job.number(format!("{resource}Provisioned").as_str())?;
    let resource = resource.to_ascii_lowercase();
    (request <= last_limit).then(|| {
        format!(
            "a job that ran out of {resource} still requests too little, and will probably be held again; while it is \
             held, raise its request with `kuntur qedit JOB request_{resource} SIZE`"
        )
    })
}
