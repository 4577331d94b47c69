//! The negotiator's HTTP routes and their handlers.

use std::collections::HashSet;
use std::sync::Arc;

use kuntur_classad::{Ad, Context, Reads};
use kuntur_model::Now;
use kuntur_protocol::api::{self, CommandResponses};
use kuntur_protocol::credentials::Role;
use kuntur_protocol::messages::{CommandId, SCHEDD_LINK, STARTD_LINK};
use kuntur_protocol::{ApiError, Daemon};
use kuntur_server::{AccessRule, AdStream, Caller, Routes, stream_ads};
use tokio::runtime::Handle;

use super::event_loop::EventLoop;
use super::event_sender::{EventSender, Input};
use super::{dashboard, metrics};
use crate::Negotiator;

/// A query reads this many slots at a time, which bounds the old ads that a stalled client keeps in memory.
pub const PAGE_SIZE: usize = 4096;

pub fn build_routes(sender: EventSender) -> Routes<EventSender> {
    let startd_sender = sender.clone();
    let schedd_sender = sender.clone();
    Routes::new(Daemon::Negotiator, sender)
        .link(STARTD_LINK, Role::Machine, move |notification| startd_sender.send(Input::Startd(notification)))
        .link(SCHEDD_LINK, Role::Schedd, move |notification| schedd_sender.send(Input::Schedd(notification)))
        .monitoring(Role::User, metrics::collect_metrics, |sender| sender.call(|_| Ok(())))
        .query(AccessRule::role_or_own_machine(Role::User), query_slots)
        .query(Role::User, |sender, _, api::AccountsQuery { active_since }| {
            query_ads(sender, move |event_loop| {
                event_loop.negotiator.list_accounts(active_since, event_loop.clock.now())
            })
        })
        .query(Role::User, |sender, _, api::GroupsQuery| {
            query_ads(sender, |event_loop| event_loop.negotiator.list_groups(event_loop.clock.now()))
        })
        .query(Role::User, |sender, _, api::ConcurrencyLimitsQuery| {
            query_ads(sender, |event_loop| event_loop.negotiator.list_limits())
        })
        .query(Role::User, |sender, _, api::ScheddsQuery| {
            query_ads(sender, |event_loop| event_loop.negotiator.list_schedds())
        })
        .query(Role::User, |sender, _, api::NegotiatorQuery| {
            query_ads(sender, |event_loop| vec![build_negotiator_ad(event_loop)])
        })
        .query(Role::User, |sender, _, api::VictimsQuery| {
            query_ads(sender, |event_loop| event_loop.negotiator.list_victims())
        })
        .call(Role::User, |sender, caller, api::LocateSchedd { schedd }| {
            sender.call(move |event_loop| event_loop.locate_schedd(schedd, caller.credential))
        })
        .call(Role::User, |sender, _, api::GetConfig| sender.call(|event_loop| Ok(event_loop.config.clone())))
        .call(Role::User, dashboard::render_page)
        .call(Role::Admin, |sender, _, edit: api::EditAccount| {
            sender.call(|event_loop| event_loop.negotiator.edit_account(edit, event_loop.clock.now()))
        })
        .call(Role::Admin, |sender, _, api::ResetAllUsage| {
            sender.call(|event_loop| {
                event_loop.negotiator.reset_all_usage(event_loop.clock.now());
                Ok(())
            })
        })
        .call(Role::Admin, |sender, _, request: api::ImportAccounts| {
            sender.call(|event_loop| event_loop.negotiator.import_accounts(request, event_loop.clock.now()))
        })
        .call(AccessRule::role_or_own_machine(Role::Admin), handle_machine_command)
        .call(AccessRule::role_or_own_machine(Role::Admin), handle_reconfig)
        .query(Role::Admin, |sender, _, api::TokensQuery| query_ads(sender, |event_loop| event_loop.tokens.to_ads()))
        .call(Role::Admin, |sender, _, invite: api::InviteRequest| {
            sender.call(|event_loop| event_loop.create_invitation(invite))
        })
        .call(Role::Admin, |sender, _, api::RevokeRequest { token }| {
            sender.call(move |event_loop| event_loop.tokens.revoke(&token))
        })
        .call(Role::Guest, |sender, caller, join: api::JoinRequest| {
            sender.call(move |event_loop| event_loop.redeem_invitation(caller.credential.id, join))
        })
}

fn build_negotiator_ad(event_loop: &EventLoop) -> Ad {
    let host = event_loop.config.get_text("FULL_HOSTNAME").unwrap_or_default();
    let end_time = event_loop.negotiator.stats().last_cycle_time + event_loop.last_cycle_duration.as_secs() as i64;
    let ad = event_loop.negotiator.build_ad(event_loop.clock.now());
    ad.with("Name", host.as_str())
        .with("Machine", host)
        .with("LastNegotiationCycleDuration0", event_loop.last_cycle_duration.as_secs_f64())
        .with("LastNegotiationCycleEnd0", end_time)
}

async fn handle_machine_command(
    sender: EventSender,
    caller: Caller,
    command: api::MachineCommandRequest,
) -> Result<CommandResponses, ApiError> {
    let send_command = move |negotiator: &mut Negotiator, now| match caller.machine_name() {
        Some(startd) => negotiator.send_owner_command(startd.to_owned(), command, now),
        None => negotiator.send_machine_command(command, now),
    };
    send_and_await_responses(sender, send_command).await
}

async fn send_and_await_responses(
    sender: EventSender,
    send_command: impl FnOnce(&mut Negotiator, Now) -> Result<CommandId, String> + Send + 'static,
) -> Result<CommandResponses, ApiError> {
    let task = |event_loop: &mut EventLoop| {
        send_command(&mut event_loop.negotiator, event_loop.clock.now()).map(|id| event_loop.subscribe_to_responses(id))
    };
    sender.call(task).await?.await.map_err(|_| ApiError::stopping())
}

async fn handle_reconfig(
    sender: EventSender,
    caller: Caller,
    request: api::Reconfig,
) -> Result<CommandResponses, ApiError> {
    let name = request.0.clone().unwrap_or_default();
    if let Some(startd) = caller.machine_name().map(str::to_owned) {
        if !request.selects(&startd) {
            return Err(ApiError::BadRequest(format!("the token of {startd} cannot reconfigure {name:?}")));
        }
        return send_and_await_responses(sender, |negotiator, now| negotiator.reconfigure_startd(startd, now)).await;
    }
    let (mut responses, remote_responses) =
        sender.clone().call(move |event_loop| Ok(event_loop.reconfigure(&request))).await?;
    if let Some(remote_responses) = remote_responses {
        sender.reconfigured.notify_one();
        responses.0.extend(remote_responses.await.map_err(|_| ApiError::stopping())?.0);
    }
    if responses.0.is_empty() {
        return Err(ApiError::BadRequest(format!("no daemon or host named {name:?} is connected to the negotiator")));
    }
    Ok(responses)
}

async fn query_ads(
    sender: EventSender,
    list_ads: impl FnOnce(&mut EventLoop) -> Vec<Ad> + Send + 'static,
) -> Result<AdStream, ApiError> {
    sender.call(move |event_loop| Ok(list_ads(event_loop))).await.map(AdStream::from_ads)
}

/// Projects ads onto `attributes` and all attributes that those reference.
struct Projection {
    attributes: Reads,
    /// The last ad and its expanded attribute set. Consecutive slots usually have the same expressions.
    last: Option<(Arc<Ad>, Reads)>,
}

impl Projection {
    fn project(&mut self, ad: &Arc<Ad>) -> Ad {
        self.last.take_if(|(last, _)| !last.has_same_formulas(ad));
        self.last.get_or_insert_with(|| (ad.clone(), self.attributes.through(ad))).1.project(ad)
    }
}

async fn query_slots(sender: EventSender, caller: Caller, query: api::SlotsQuery) -> Result<AdStream, ApiError> {
    let api::SlotsQuery { names, constraint, limit, attributes } = query;
    // For a machine token, `names` only filters that machine's slots, so the result reveals nothing about other
    // machines.
    let selects_slots =
        |startd: &&str| !names.is_empty() && !names.iter().any(|name| name.eq_ignore_ascii_case(startd));
    let selected_slots: Option<HashSet<_>> =
        caller.machine_name().filter(selects_slots).map(|_| names.iter().cloned().collect());
    let runtime = Handle::current();
    let names = Arc::new(names);
    let satisfies_constraint =
        move |ad: &Ad| constraint.as_ref().is_none_or(|expr| Context::new(ad).evaluate(expr).holds());
    Ok(stream_ads(move |sink| {
        let mut after = Some(String::new());
        let mut remaining_count = limit.unwrap_or(usize::MAX);
        let mut projection = attributes.map(|attributes| Projection { attributes, last: None });
        while let Some(slot) = after {
            let names = names.clone();
            let machine = caller.machine_name().map(str::to_owned);
            let read_page = move |event_loop: &mut EventLoop| match machine {
                Some(startd) => Ok(event_loop.negotiator.list_startd_slots(&startd, &slot, PAGE_SIZE)),
                None => Ok(event_loop.negotiator.list_slots(&names, &slot, PAGE_SIZE)),
            };
            let page = runtime.block_on(sender.clone().call(read_page))?;
            for (_, ad) in
                page.iter().filter(|(slot, _)| selected_slots.as_ref().is_none_or(|names| names.contains(slot)))
            {
                let selected_ad = Some(ad).filter(|ad| remaining_count > 0 && satisfies_constraint(ad));
                let projected_ad = selected_ad.zip(projection.as_mut()).map(|(ad, projection)| projection.project(ad));
                remaining_count -= usize::from(selected_ad.is_some());
                if !sink.send(projected_ad.as_ref().or(selected_ad.map(Arc::as_ref))) || remaining_count == 0 {
                    return Ok(());
                }
            }
            after = page.get(PAGE_SIZE - 1).map(|(slot, _)| slot.clone());
        }
        Ok(())
    }))
}
