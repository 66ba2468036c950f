//! Edits a request so that Envoy sends it to the right host.

use serde_json::json;

use super::context::{Context, WHOLE_BODY};
use super::host::{DESTINATION_HEADER, Headers, MAX_RETRIES_HEADER, Property, RANK_HEADER};
use super::prefill::PrefillLeg;
use super::transfer;
use crate::inspect::route::is_waiting_route;
use crate::lifecycle::{Forward, Prefill};
use crate::model::{Api, Attempt};

/// No host has this address, so Envoy falls back on its own load balancer.
const ANY_HOST: &str = "0.0.0.0:0";
/// Names the prefill replica to llm-d's sidecar.
const PREFILLER_HEADER: &str = "x-prefiller-host-port";

/// When a request that has been addressed goes to its replica.
pub enum Departure {
    /// At once, with the prefill leg that the worker sends to SGLang, if there is one.
    Now(Option<PrefillLeg>),
    /// Once vLLM's prefill replica has answered.
    AfterPrefill,
}

/// Addresses the request to its replica, and queues the call to a replica that prefills it.
pub fn to_replica(cx: &mut Context, forward: &Forward, api: Api) -> Departure {
    // Envoy's retry goes to the second entry. On the re-entry listener, that is a new decision.
    let destinations = match cx.config.envoy.eds {
        true => [&*forward.address, &cx.reentry_address].join(","),
        false => {
            let fallbacks = cx.in_flight(|request| request.fallbacks(forward));
            format!("{},{}", forward.address, fallbacks.join(","))
        }
    };
    let request = cx.request();
    request.set_header(DESTINATION_HEADER, &destinations);
    request.set_header(Attempt::HEADER, &forward.attempt.sign(&cx.signing_key));
    if let Some(rank) = forward.rank {
        request.set_header(RANK_HEADER, &rank.to_string());
    }
    if let Some(Prefill::Sidecar(address)) = forward.prefill.as_deref() {
        request.set_header(PREFILLER_HEADER, address);
    }
    if let Some(donor) = &forward.donor {
        transfer::set_params(cx, json!({"remote_kv_source": donor}));
    }
    let mut departure = Departure::Now(None);
    match forward.prefill.as_deref() {
        Some(Prefill::Call {
            address,
            rank,
            bootstrap,
        }) => {
            let leg = PrefillLeg::start(cx, api, forward, (address, *rank), bootstrap);
            departure = Departure::Now(leg);
        }
        Some(Prefill::Nixl {
            address,
            rank,
            timeout,
        }) => {
            if transfer::start(cx, api, forward, (address, *rank), *timeout) {
                departure = Departure::AfterPrefill;
            }
        }
        _ => set_rank_in_body(cx, forward, api),
    }
    prepare_to_send(cx);
    departure
}

/// Leaves the choice of a host to Envoy, for a request that the router only observes.
pub fn to_any_host(cx: &mut Context) {
    cx.request().set_header(DESTINATION_HEADER, ANY_HOST);
    prepare_to_send(cx);
}

/// Addresses a restarted stream to the next of its destinations, as Envoy's own retry would. Also undoes
/// the redirect with which the `custom_response` filter restarted the stream.
pub fn to_next_host(cx: &Context, headers: &Headers, attempt: &Attempt, failed_host: &str) {
    let mut listed = headers.text(DESTINATION_HEADER).split(',');
    let first = listed.next().unwrap_or_default();
    let next = listed.find(|host| ![first, failed_host].contains(host));
    let (request, next) = (cx.request(), next.unwrap_or(first));
    request.set_header(Attempt::HEADER, &attempt.sign(&cx.signing_key));
    request.set_header(DESTINATION_HEADER, next);
    request.set_header(MAX_RETRIES_HEADER, "0");
    request.set_header(":authority", next);
    request.set_header(":method", "POST");
}

/// SGLang's `/generate` takes its rank from the body, where an earlier attempt may have left another.
fn set_rank_in_body(cx: &mut Context, forward: &Forward, api: Api) {
    if api == Api::Generate && (forward.rank.is_some() || forward.attempt.tried.len() > 1) {
        let body = cx.request().body(WHOLE_BODY);
        if let Ok(body) = cx.inspector.with_rank(&body, forward.rank) {
            cx.request().set_body(&body);
        }
    }
}

fn prepare_to_send(cx: &mut Context) {
    cx.router.close_span(cx.id, None, cx.host.now());
    // The tokens of a compressed reply could not be counted.
    if cx.in_flight(|request| request.has_token_quota()) {
        cx.request().remove_header("accept-encoding");
    }
    if is_waiting_route(cx.property(Property::RouteName).as_bytes()) {
        cx.host.clear_route_cache(cx.stream);
    }
}
